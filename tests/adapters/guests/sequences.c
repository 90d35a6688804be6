/*
 * sequences DEVICE SEED ROUNDS
 *
 * Each round connects two new queue pairs, takes random steps until one fails, and flushes both. It
 * prints every result. A step ends only when its effects are there, so no account depends on timing.
 */
#include "../../programs/api/rig.h"

#include <stdbool.h>

enum { STEPS = 12, LIST = 4, SGES = 3, INLINE = 48, SLOT = 3072, PACKET = 256, QUEUE = 127 };
enum { REMOTE = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC };

/* At most one request of a list has a fault. The last three need a reliable connection. */
enum fault { NONE, LONG_LIST, LONG_INLINE, LOCAL_KEY, LOCAL_BOUNDS, RECEIVE, TARGET, NOT_READY };

/* Each request of a list has its own slots, so that the order of reads and writes is no matter. */
static struct {
	_Alignas(8) char source[LIST + 1][SLOT], result[LIST][SLOT], target[LIST][SLOT];
	char inbox[QUEUE][SLOT + GRH];
} space;

static uint64_t state;
static enum ibv_qp_type type;
static struct ibv_mr *whole, *narrow;
static struct ibv_cq *sends, *receives;
static struct ibv_qp *from, *to;
static struct ibv_srq *srq;
static struct ibv_ah *ah;
static unsigned posted, received, next_id;
static bool failed;

static unsigned below(unsigned bound)
{
	state = state * 6364136223846793005u + 1442695040888963407u;
	return (state >> 33) % bound;
}

static unsigned digest(const void *bytes, size_t length)
{
	unsigned sum = 0;

	while (length--)
		sum = sum * 31 + ((const unsigned char *)bytes)[length];
	return sum;
}

static void tell(const char *verb, int error)
{
	printf("%s: %s\n", verb, strerror(error));
}

static void connect_to(struct ibv_qp *qp, struct ibv_qp *peer)
{
	struct ibv_qp_attr attr = {
		.port_num = 1, .qkey = QKEY, .qp_access_flags = REMOTE, .ah_attr = here,
		.path_mtu = IBV_MTU_1024, .dest_qp_num = peer->qp_num, .max_dest_rd_atomic = LIST,
		.max_rd_atomic = LIST, .timeout = 18, .retry_cnt = 6, .min_rnr_timer = 1,
	};
	int rc = type == IBV_QPT_RC ? ~0 : 0, ud = type == IBV_QPT_UD ? ~0 : 0;

	move(qp, attr, IBV_QPS_INIT,
	     IBV_QP_PKEY_INDEX | IBV_QP_PORT | (ud ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS));
	move(qp, attr, IBV_QPS_RTR,
	     (~ud & (IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN)) |
		     (rc & (IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)));
	move(qp, attr, IBV_QPS_RTS,
	     IBV_QP_SQ_PSN | (rc & (IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
				    IBV_QP_MAX_QP_RD_ATOMIC)));
}

static int enter(struct ibv_qp *qp, enum ibv_qp_state qp_state)
{
	return ibv_modify_qp(qp, &(struct ibv_qp_attr){ .qp_state = qp_state }, IBV_QP_STATE);
}

static int state_of(struct ibv_qp *qp)
{
	struct ibv_qp_init_attr init;
	struct ibv_qp_attr attr;

	OK(ibv_query_qp(qp, &attr, IBV_QP_STATE, &init));
	return attr.qp_state;
}

/* Cuts `length` bytes at `start` into one to SGES elements, none of them empty. */
static int cut(struct ibv_sge *list, char *start, unsigned length)
{
	int count = length < SGES ? !!length : 1 + (int)below(SGES);

	for (int index = 0; index < count; index++) {
		unsigned begin = length * index / count, end = length * (index + 1) / count;

		list[index] = (struct ibv_sge){ (uintptr_t)start + begin, end - begin, whole->lkey };
	}
	return count;
}

static void post_receive(unsigned length, bool bad_key)
{
	struct ibv_sge list[SGES];
	struct ibv_recv_wr *bad, wr = { .wr_id = posted, .sg_list = list };

	wr.num_sge = cut(list, space.inbox[posted++], length);
	if (bad_key)
		list[0].lkey = ~0u;
	OK(srq ? ibv_post_srq_recv(srq, &wr, &bad) : ibv_post_recv(to, &wr, &bad));
}

static void take_receive(void)
{
	struct ibv_wc wc = next_completion(receives);
	unsigned skip = type == IBV_QPT_UD ? GRH : 0, immediate = wc.wc_flags & IBV_WC_WITH_IMM;

	EQUAL(wc.qp_num, to->qp_num);
	printf("receive %lu: %s", wc.wr_id, ibv_wc_status_str(wc.status));
	if (wc.status == IBV_WC_SUCCESS)
		printf(": opcode %d, %u bytes, immediate %u %x", wc.opcode, wc.byte_len, immediate,
		       immediate ? wc.imm_data : 0);
	if (wc.status == IBV_WC_SUCCESS && wc.opcode == IBV_WC_RECV)
		printf(", content %x", digest(space.inbox[wc.wr_id] + skip, wc.byte_len - skip));
	if (wc.status == IBV_WC_SUCCESS && type == IBV_QPT_UD)
		EQUAL(wc.src_qp, from->qp_num);
	putchar('\n');
	received++;
}

/* Returns the completion's id. */
static uint64_t take_send(void)
{
	struct ibv_wc wc = next_completion(sends);

	EQUAL(wc.qp_num, from->qp_num);
	printf("send %lu: %s", wc.wr_id, ibv_wc_status_str(wc.status));
	if (wc.status == IBV_WC_SUCCESS)
		printf(": opcode %d", wc.opcode);
	putchar('\n');
	failed |= wc.status != IBV_WC_SUCCESS;
	return wc.wr_id;
}

static enum ibv_wr_opcode choose_opcode(enum fault fault)
{
	static const enum ibv_wr_opcode opcodes[] = {
		IBV_WR_SEND, IBV_WR_SEND_WITH_IMM, IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_RDMA_WRITE,
		IBV_WR_RDMA_READ, IBV_WR_ATOMIC_CMP_AND_SWP, IBV_WR_ATOMIC_FETCH_AND_ADD,
	};

	if (fault == TARGET)
		return opcodes[3 + below(4)];
	if (fault == RECEIVE || type == IBV_QPT_UD)
		return opcodes[below(2)];
	return opcodes[below(fault == NOT_READY ? 3 : fault || type == IBV_QPT_UC ? 4 : 7)];
}

/* Makes the request in `slot`. If it is `live`, and so will be sent, also posts its receive. */
static void compose(struct ibv_send_wr *wr, struct ibv_sge *list, int slot, enum fault fault, bool live)
{
	enum ibv_wr_opcode opcode = choose_opcode(fault);
	bool atomic = opcode >= IBV_WR_ATOMIC_CMP_AND_SWP, fetches = opcode >= IBV_WR_RDMA_READ;
	unsigned most = fault || type == IBV_QPT_UD ? PACKET : below(2) ? INLINE : SLOT - 8;
	unsigned length = atomic ? 8 : fault ? 9 + below(most) : below(most + 1);
	char *own = fetches ? space.result[slot] : space.source[slot] + below(8);
	uint64_t target = (uintptr_t)space.target[slot] + (atomic ? 0 : below(8));
	uint32_t rkey = whole->rkey;

	*wr = (struct ibv_send_wr){ .wr_id = next_id++, .opcode = opcode, .sg_list = list };
	wr->imm_data = below(1 << 30);
	wr->send_flags = below(8) & (type == IBV_QPT_RC ? ~0 : ~IBV_SEND_FENCE);
	wr->num_sge = cut(list, own, length);
	if (atomic)
		list[0].length = 8, wr->num_sge = 1;
	if (!fault && !fetches && length <= INLINE && below(2))
		wr->send_flags |= IBV_SEND_INLINE;

	if (fault == LONG_LIST)
		for (wr->num_sge = 1; wr->num_sge < 2 * SGES; wr->num_sge++)
			list[wr->num_sge] = list[0];
	if (fault == LONG_INLINE)
		list[0].length = 600, wr->send_flags |= IBV_SEND_INLINE;
	if (fault == LOCAL_KEY)
		list[0].lkey = ~0u;
	/* That region covers a few other bytes, and grants nothing. */
	if (fault == LOCAL_BOUNDS)
		list[0].lkey = narrow->lkey;
	if (fault == TARGET)
		switch (below(3)) {
		case 0: rkey = 0x7fffff00; break;
		case 1: rkey = narrow->rkey, target = (uintptr_t)narrow->addr; break;
		default: target = (uintptr_t)(&space + 1);
		}

	if (type == IBV_QPT_UD)
		wr->wr.ud.ah = ah, wr->wr.ud.remote_qpn = to->qp_num, wr->wr.ud.remote_qkey = QKEY;
	else if (atomic)
		wr->wr.atomic.remote_addr = target, wr->wr.atomic.rkey = rkey,
		wr->wr.atomic.compare_add = below(2) ? below(99) : *(uint64_t *)space.target[slot],
		wr->wr.atomic.swap = below(1 << 30);
	else
		wr->wr.rdma.remote_addr = target, wr->wr.rdma.rkey = rkey;

	if (!live || fetches || opcode == IBV_WR_RDMA_WRITE || (fault && fault != RECEIVE))
		return;
	if (fault == RECEIVE && below(2))
		post_receive(length - 1, false);
	else
		post_receive(GRH + length + below(8), fault == RECEIVE);
}

/* An empty send after all else. Once both ends have seen it, everything before it has arrived. */
static void settle(bool live)
{
	struct ibv_send_wr *bad, wr = {
		.wr_id = next_id++, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED,
		.wr.ud = { ah, to->qp_num, QKEY },
	};

	if (live)
		post_receive(GRH, false);
	OK(ibv_post_send(from, &wr, &bad));
	while (take_send() != wr.wr_id)
		;
	while (received < posted)
		take_receive();
}

static void post_list(void)
{
	enum fault fault = below(3) ? NONE : 1 + below(type == IBV_QPT_RC ? NOT_READY : LOCAL_BOUNDS);
	int count = 1 + below(LIST), faulty = fault ? (int)below(count) : count;
	struct ibv_send_wr list[LIST], *bad = NULL;
	struct ibv_sge elements[LIST][2 * SGES];

	for (int slot = 0; slot < count; slot++) {
		compose(&list[slot], elements[slot], slot, slot == faulty ? fault : NONE, slot <= faulty);
		list[slot].next = slot + 1 < count ? &list[slot + 1] : NULL;
	}
	int error = ibv_post_send(from, list, &bad);
	printf("post of %d with fault %d: %s: at %ld\n", count, fault, strerror(error), error ? bad - list : -1);
	settle(fault <= LONG_INLINE);
	printf("results %x, targets %x\n", digest(space.result, sizeof(space.result)),
	       digest(space.target, sizeof(space.target)));
}

static void call_control_verb(void)
{
	struct ibv_mr *region;
	int rights;

	switch (below(6)) {
	case 0: return tell("dealloc_pd", ibv_dealloc_pd(pd));
	case 1: return tell("destroy_cq", ibv_destroy_cq(below(2) ? sends : receives));
	case 2: return tell("modify_qp", enter(to, below(2) ? IBV_QPS_RTS : IBV_QPS_INIT + below(2)));
	case 3: return tell("resize_cq", ibv_resize_cq(receives, below(4) ? QUEUE + below(99) : 0));
	case 4: return tell("destroy_srq", srq ? ibv_destroy_srq(srq) : 0);
	default:
		rights = below(16);
		region = ibv_reg_mr(pd, space.target[0] + below(99), 8, rights);
		tell("reg_mr", region ? ibv_dereg_mr(region) : errno);
	}
}

static void play_round(void)
{
	struct ibv_qp_init_attr init = { .cap = { 2 * LIST, QUEUE, SGES, SGES, INLINE } };
	struct ibv_srq_init_attr shared = { .attr = { QUEUE, SGES, 0 } };

	init.qp_type = type = below(2) ? IBV_QPT_RC : below(2) ? IBV_QPT_UC : IBV_QPT_UD;
	init.sq_sig_all = !below(4);
	init.send_cq = sends = MADE(ibv_create_cq(context, QUEUE, NULL, NULL, 0));
	init.recv_cq = receives = MADE(ibv_create_cq(context, QUEUE, NULL, NULL, 0));
	from = MADE(ibv_create_qp(pd, &init));
	init.srq = srq = below(3) ? NULL : MADE(ibv_create_srq(pd, &shared));
	to = MADE(ibv_create_qp(pd, &init));
	printf("type %d, shared %d\n", type, !!srq);
	connect_to(from, to);
	connect_to(to, from);

	posted = received = next_id = failed = 0;
	for (int step = 0; step < STEPS && !failed; step++)
		below(4) ? post_list() : call_control_verb();
	/* Soft-RoCE has no send-queue error, and goes to the error state instead. */
	printf("states %d %d\n", state_of(from) == IBV_QPS_SQE ? IBV_QPS_ERR : state_of(from), state_of(to));
	for (int spare = srq ? 0 : below(4); spare > 0; spare--)
		post_receive(8, false);
	OK(enter(from, IBV_QPS_ERR) || enter(to, IBV_QPS_ERR));
	settle(false);

	OK(ibv_destroy_qp(from) || ibv_destroy_qp(to) || (srq && ibv_destroy_srq(srq)));
	OK(ibv_destroy_cq(sends) || ibv_destroy_cq(receives));
}

int main(int count, char **arguments)
{
	EQUAL(count, 4);
	open_device(arguments[1]);
	whole = MADE(ibv_reg_mr(pd, &space, sizeof(space), RIGHTS));
	narrow = MADE(ibv_reg_mr(pd, space.source[LIST], 2 * PACKET, 0));
	ah = MADE(ibv_create_ah(pd, &here));
	for (size_t index = 0; index < sizeof(space.source); index++)
		((char *)space.source)[index] = below(256);
	for (long seed = atol(arguments[2]), end = seed + atol(arguments[3]); seed < end; seed++) {
		printf("seed %ld\n", seed);
		state = seed * 0x9e3779b97f4a7c15u;
		memset(space.result, 0, sizeof(space.result));
		memset(space.target, 0, sizeof(space.target));
		play_round();
	}
}

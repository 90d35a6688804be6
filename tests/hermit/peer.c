/* peer FOLDER [spoil]: side "b" of examples/hermit, as an ordinary program on the machine's own
   libibverbs and its first adapter. With "spoil" it writes one wrong byte. */
#include <arpa/inet.h>
#include <assert.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { ROUNDS = 200, LEN = 10000, READS = 4, FIRST_PSN = 77 };

/* As Endpoint::to_bytes and Remote::to_bytes give them. */
struct endpoint {
	union ibv_gid gid;
	uint32_t number, psn;
	uint16_t lid;
	uint8_t mtu, reads, zero[4];
};
struct __attribute__((packed)) remote {
	uint64_t address;
	uint32_t key;
};

static struct {
	uint64_t counter;
	uint8_t window[LEN], written[LEN], copy[LEN];
	uint64_t old, outgoing, incoming;
} memory;
static struct ibv_qp *qp;
static struct ibv_mr *mr;
static struct remote there;

static void meet(const char *topic, const void *own, void *theirs, size_t len)
{
	char name[32];
	FILE *file;

	sprintf(name, "b.%s", topic);
	assert((file = fopen(name, "w")) && fwrite(own, len, 1, file) && !fclose(file));
	name[0] = 'a';
	for (size_t got = 0; !got; usleep(10000))
		if ((file = fopen(name, "r")))
			got = fread(theirs, len, 1, file), fclose(file);
}

static void connect_to_guest(void)
{
	struct endpoint peer, own = {
		.number = qp->qp_num, .psn = FIRST_PSN, .mtu = IBV_MTU_1024, .reads = READS };
	struct remote here = { (uintptr_t)&memory, mr->rkey };

	assert(!ibv_query_gid(qp->context, 1, 0, &own.gid));
	meet("endpoint", &own, &peer, sizeof own);
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_INIT, .port_num = 1,
		.qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC,
		.ah_attr = { .grh = { .dgid = peer.gid, .hop_limit = 64 }, .is_global = 1, .port_num = 1 },
		.path_mtu = own.mtu, .dest_qp_num = peer.number, .rq_psn = peer.psn, .sq_psn = own.psn,
		.max_dest_rd_atomic = READS, .max_rd_atomic = READS,
		.min_rnr_timer = 12, .timeout = 18, .retry_cnt = 7, .rnr_retry = 7,
	};
	assert(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	attr.qp_state = IBV_QPS_RTR;
	assert(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
			      IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	attr.qp_state = IBV_QPS_RTS;
	assert(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
			      IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
	meet("remote", &here, &there, sizeof here);
}

static struct ibv_wc next_success(struct ibv_cq *cq)
{
	struct ibv_wc wc;

	while (ibv_poll_cq(cq, 1, &wc) < 1)
		usleep(100);
	assert(wc.status == IBV_WC_SUCCESS);
	return wc;
}

static void carry_out(struct ibv_send_wr wr, void *bytes, uint32_t len)
{
	struct ibv_send_wr *bad;

	wr.sg_list = &(struct ibv_sge){ (uintptr_t)bytes, len, mr->lkey };
	wr.num_sge = 1;
	assert(!ibv_post_send(qp, &wr, &bad));
	next_success(qp->send_cq);
}

static uint64_t atomic(enum ibv_wr_opcode opcode, uint64_t compare_add, uint64_t swap)
{
	struct ibv_send_wr wr = { .opcode = opcode, .wr.atomic = { there.address, compare_add, swap, there.key } };

	carry_out(wr, &memory.old, 8);
	return memory.old;
}

static void exchange(void)
{
	struct ibv_send_wr wr = { .opcode = IBV_WR_RDMA_WRITE, .wr.rdma = { there.address + 8, there.key } };
	struct ibv_sge room = { (uintptr_t)&memory.incoming, 8, mr->lkey };
	struct ibv_recv_wr receive = { .sg_list = &room, .num_sge = 1 }, *bad;

	carry_out(wr, memory.written, LEN);
	wr.opcode = IBV_WR_RDMA_READ;
	carry_out(wr, memory.copy, LEN);
	assert(!memcmp(memory.copy, memory.written, LEN));

	assert(atomic(IBV_WR_ATOMIC_FETCH_AND_ADD, 40, 0) == 0);
	assert(atomic(IBV_WR_ATOMIC_CMP_AND_SWP, 40, 42) == 40);

	for (uint32_t round = 0; round < ROUNDS; round++) {
		memory.outgoing = round * round;
		assert(!ibv_post_recv(qp, &receive, &bad));
		wr = (struct ibv_send_wr){ .opcode = IBV_WR_SEND_WITH_IMM, .imm_data = htonl(round) };
		carry_out(wr, &memory.outgoing, 8);
		assert(ntohl(next_success(qp->recv_cq).imm_data) == round && memory.incoming == round * round);
	}
}

int main(int count, char **arguments)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context;
	struct ibv_pd *pd;

	assert(count > 1 && !chdir(arguments[1]) && devices && *devices);
	assert((context = ibv_open_device(*devices)) && (pd = ibv_alloc_pd(context)));
	mr = ibv_reg_mr(pd, &memory, sizeof memory, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ |
			IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC);
	qp = ibv_create_qp(pd, &(struct ibv_qp_init_attr){
		.send_cq = ibv_create_cq(context, 4, NULL, NULL, 0),
		.recv_cq = ibv_create_cq(context, 4, NULL, NULL, 0),
		.cap = { 4, 4, 1, 1, 0 }, .qp_type = IBV_QPT_RC, .sq_sig_all = 1 });
	assert(mr && qp);
	for (int index = 0; index < LEN; index++)
		memory.written[index] = 'b' ^ index % 251;
	memory.written[LEN - 1] ^= count > 2;

	connect_to_guest();
	exchange();
	assert(memory.counter == 42);
	for (int index = 0; index < LEN; index++)
		assert(memory.window[index] == ('a' ^ index % 251));
	puts("b: all was right for the native peer");
}

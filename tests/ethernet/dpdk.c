/*
 * Starts a port as DPDK's mlx4 driver does, and receives on four work queues. It calls every verb
 * in the driver's glue table. The driver would take the queues over with two direct verbs, which
 * are refused, so this program posts and polls in the ordinary way.
 */
#include "../programs/api/rig.h"

#include <arpa/inet.h>
#include <infiniband/mlx4dv.h>
#include <poll.h>

enum { QUEUES = 4, LOG_QUEUES = 2, SLOT = 128, FLOWS = 5 };

#define VERBS(X) \
	X(fork_init) X(get_async_event) X(ack_async_event) X(alloc_pd) X(dealloc_pd) \
	X(get_device_list) X(free_device_list) X(open_device) X(close_device) X(get_device_name) \
	X(query_device) X(query_device_ex) X(port_state_str) X(create_comp_channel) \
	X(destroy_comp_channel) X(create_cq) X(destroy_cq) X(get_cq_event) X(ack_cq_events) \
	X(create_flow) X(destroy_flow) X(create_qp) X(create_qp_ex) X(destroy_qp) X(modify_qp) \
	X(dereg_mr) X(create_rwq_ind_table) X(destroy_rwq_ind_table) X(create_wq) X(destroy_wq) \
	X(modify_wq) X(query_port) X(reg_mr)
#define INDEX(name) CALL_##name,
enum { VERBS(INDEX) CALLS };
static int called[CALLS];
#define GLUE(name, ...) (called[CALL_##name]++, ibv_##name(__VA_ARGS__))

/* The key and five IPv4 flows of Microsoft's RSS verification table, with their hashes over TCP. */
static uint8_t key[40] = "\x6d\x5a\x56\xda\x25\x5b\x0e\xc2\x41\x67\x25\x3d\x43\xa3\x8f\xb0\xd0\xca\x2b\xcb"
			 "\xae\x7b\x30\xb4\x77\xcb\x2d\xa3\x80\x30\xf2\x0c\x6a\x42\xb7\x3b\xbe\xac\x01\xfa";
static const struct {
	const char *source, *destination;
	uint16_t source_port, destination_port;
	uint32_t hash;
} flows[FLOWS] = {
	{ "66.9.149.187", "161.142.100.80", 2794, 1766, 0x51ccc178 },
	{ "199.92.111.2", "65.69.140.83", 14230, 4739, 0xc626b0ea },
	{ "24.19.198.95", "12.22.207.184", 12898, 38024, 0x5c2b394a },
	{ "38.27.205.30", "209.142.163.6", 48228, 2217, 0xafc7327f },
	{ "153.39.163.191", "202.188.127.2", 44251, 1303, 0x10e828a2 },
};

static struct ibv_comp_channel *channel;
static struct ibv_cq *cqs[QUEUES], *send_cq;
static struct ibv_wq *wqs[QUEUES];
static struct ibv_rwq_ind_table *table;
static struct ibv_qp *sender, *scaler;
static struct ibv_flow *rule;
static uint8_t mac[6];

static void probe(void)
{
	struct ibv_device_attr attr;
	struct ibv_device_attr_ex extended;
	struct ibv_port_attr port;
	union ibv_gid gid;

	OK(GLUE(fork_init));
	struct ibv_device **list = MADE(GLUE(get_device_list, NULL));
	CHECK(*GLUE(get_device_name, list[0]));
	context = MADE(GLUE(open_device, list[0]));
	GLUE(free_device_list, list);
	OK(GLUE(query_device, context, &attr));
	CHECK(attr.device_cap_flags & IBV_DEVICE_MANAGED_FLOW_STEERING);
	OK(GLUE(query_device_ex, context, NULL, &extended));
	CHECK(ibv_is_qpt_supported(extended.rss_caps.supported_qpts, IBV_QPT_RAW_PACKET));
	CHECK(extended.rss_caps.max_rwq_indirection_table_size >= QUEUES);
	OK(GLUE(query_port, context, 1, &port));
	EQUAL(port.link_layer, IBV_LINK_LAYER_ETHERNET);
	OK(strcmp(GLUE(port_state_str, port.state), "active"));
	pd = MADE(GLUE(alloc_pd, context));
	mr = MADE(GLUE(reg_mr, pd, &memory, sizeof(memory), IBV_ACCESS_LOCAL_WRITE));

	/* The driver asks the network interface. There is none, but the first GID has the address. */
	OK(ibv_query_gid(context, 1, 0, &gid));
	memcpy(mac, gid.raw + 8, 3);
	memcpy(mac + 3, gid.raw + 13, 3);
	mac[0] ^= 2;
}

static void enter(struct ibv_qp *qp, enum ibv_qp_state state)
{
	struct ibv_qp_attr attr = { .qp_state = state, .port_num = 1 };
	OK(GLUE(modify_qp, qp, &attr, IBV_QP_STATE | (state == IBV_QPS_INIT ? IBV_QP_PORT : 0)));
}

static void start_sending(void)
{
	send_cq = MADE(GLUE(create_cq, context, DEPTH, NULL, NULL, 0));
	struct ibv_qp_init_attr init = {
		.send_cq = send_cq, .recv_cq = send_cq, .qp_type = IBV_QPT_RAW_PACKET,
		.cap = { .max_send_wr = DEPTH, .max_send_sge = 1, .max_inline_data = SLOT },
	};
	sender = MADE(GLUE(create_qp, pd, &init));
	enter(sender, IBV_QPS_INIT);
	enter(sender, IBV_QPS_RTR);
	enter(sender, IBV_QPS_RTS);
}

static void post_receive(int queue)
{
	struct ibv_sge sge = { (uintptr_t)(memory.in + queue * SLOT), SLOT, mr->lkey };
	struct ibv_recv_wr wr = { .wr_id = queue, .sg_list = &sge, .num_sge = 1 }, *bad;
	OK(ibv_post_wq_recv(wqs[queue], &wr, &bad));
}

static void start_receiving(void)
{
	channel = MADE(GLUE(create_comp_channel, context));
	for (int i = 0; i < QUEUES; i++) {
		cqs[i] = MADE(GLUE(create_cq, context, DEPTH, NULL, channel, 0));
		struct ibv_wq_init_attr init = {
			.wq_type = IBV_WQT_RQ, .max_wr = DEPTH, .max_sge = 1, .pd = pd, .cq = cqs[i],
		};
		struct ibv_wq_attr ready = { .attr_mask = IBV_WQ_ATTR_STATE, .wq_state = IBV_WQS_RDY };
		wqs[i] = MADE(GLUE(create_wq, context, &init));
		OK(GLUE(modify_wq, wqs[i], &ready));
		post_receive(i);
	}
	struct ibv_rwq_ind_table_init_attr entries = { .log_ind_tbl_size = LOG_QUEUES, .ind_tbl = wqs };
	table = MADE(GLUE(create_rwq_ind_table, context, &entries));

	struct ibv_qp_init_attr_ex init = {
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_RX_HASH | IBV_QP_INIT_ATTR_IND_TABLE,
		.qp_type = IBV_QPT_RAW_PACKET, .pd = pd, .rwq_ind_tbl = table,
		.rx_hash_conf = { IBV_RX_HASH_FUNC_TOEPLITZ, sizeof(key), key,
				  IBV_RX_HASH_SRC_IPV4 | IBV_RX_HASH_DST_IPV4 |
					  IBV_RX_HASH_SRC_PORT_TCP | IBV_RX_HASH_DST_PORT_TCP },
	};
	scaler = MADE(GLUE(create_qp_ex, context, &init));
	enter(scaler, IBV_QPS_INIT);
	enter(scaler, IBV_QPS_RTR);

	struct {
		struct ibv_flow_attr attr;
		struct ibv_flow_spec_eth eth;
	} own_address = {
		{ .type = IBV_FLOW_ATTR_NORMAL, .size = sizeof(own_address), .num_of_specs = 1, .port = 1 },
		{ .type = IBV_FLOW_SPEC_ETH, .size = sizeof(own_address.eth) },
	};
	memcpy(own_address.eth.val.dst_mac, mac, sizeof(mac));
	memset(own_address.eth.mask.dst_mac, 0xff, sizeof(mac));
	rule = MADE(GLUE(create_flow, scaler, &own_address.attr));
}

static void send_frame(void)
{
	struct ibv_sge sge = { (uintptr_t)memory.out, 60, mr->lkey };
	struct ibv_send_wr wr = {
		.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED
	}, *bad;
	OK(ibv_post_send(sender, &wr, &bad));
	EQUAL(next_completion(send_cq).status, IBV_WC_SUCCESS);
}

/* Sends a TCP segment of `flow` from this port, and sleeps until `queue` has it. */
static void pass(int flow, uint16_t source_port, int queue)
{
	uint16_t ports[2] = { htons(source_port), htons(flows[flow].destination_port) };
	struct ibv_cq *woken;
	void *unused;

	memcpy(memory.out, mac, sizeof(mac));
	memcpy(memory.out + 12, "\x08\x00\x45\x00\x00\x2e\x00\x00\x00\x00\x40\x06", 12);
	EQUAL(inet_pton(AF_INET, flows[flow].source, memory.out + 26), 1);
	EQUAL(inet_pton(AF_INET, flows[flow].destination, memory.out + 30), 1);
	memcpy(memory.out + 34, ports, sizeof(ports));
	OK(ibv_req_notify_cq(cqs[queue], 0));
	send_frame();
	OK(GLUE(get_cq_event, channel, &woken, &unused));
	CHECK(woken == cqs[queue]);
	GLUE(ack_cq_events, woken, 1);
	struct ibv_wc wc = next_completion(woken);
	EQUAL(wc.status, IBV_WC_SUCCESS);
	EQUAL(wc.wr_id, queue);
	EQUAL(wc.byte_len, 60);
	OK(memcmp(memory.in + queue * SLOT, memory.out, 60));
	post_receive(queue);
}

static void receive_on_every_queue(void)
{
	/* The port's last bit is bit 79 of the input, so flipping it adds the key's bits 79 to 110. */
	uint32_t of_last_bit = (key[13] >> 1) % QUEUES;
	int used = 0;

	for (int i = 0; i < FLOWS; i++) {
		for (int flip = 0; flip < 2; flip++) {
			int queue = (flows[i].hash ^ flip * of_last_bit) % QUEUES;
			pass(i, flows[i].source_port ^ flip, queue);
			used |= 1 << queue;
		}
	}
	EQUAL(used, (1 << QUEUES) - 1);
}

/* The driver watches for the link's events. This port's link never changes, so cause another. */
static void take_an_event(void)
{
	struct ibv_qp_attr drain = { .qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1 };
	struct ibv_async_event event;

	OK(GLUE(modify_qp, sender, &drain, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY));
	EQUAL(poll(&(struct pollfd){ .fd = context->async_fd, .events = POLLIN }, 1, -1), 1);
	OK(GLUE(get_async_event, context, &event));
	CHECK(event.event_type == IBV_EVENT_SQ_DRAINED && event.element.qp == sender);
	GLUE(ack_async_event, &event);
}

static void stop(void)
{
	OK(GLUE(destroy_flow, rule));
	OK(GLUE(destroy_qp, scaler));
	OK(GLUE(destroy_rwq_ind_table, table));
	for (int i = 0; i < QUEUES; i++) {
		OK(GLUE(destroy_wq, wqs[i]));
		OK(GLUE(destroy_cq, cqs[i]));
	}
	OK(GLUE(destroy_comp_channel, channel));
	OK(GLUE(destroy_qp, sender));
	OK(GLUE(destroy_cq, send_cq));
	OK(GLUE(dereg_mr, mr));
	OK(GLUE(dealloc_pd, pd));
	OK(GLUE(close_device, context));
}

static void try_direct_verbs(void)
{
	struct mlx4dv_cq layout;
	struct mlx4dv_obj object = { .cq = { send_cq, &layout } };
	uint8_t log_range = LOG_QUEUES;

	EQUAL(mlx4dv_set_context_attr(context, MLX4DV_SET_CTX_ATTR_LOG_WQS_RANGE_SZ, &log_range),
	      EOPNOTSUPP);
	EQUAL(mlx4dv_init_obj(&object, MLX4DV_OBJ_CQ), EOPNOTSUPP);
}

int main(void)
{
	probe();
	start_sending();
	start_receiving();
	try_direct_verbs();
	receive_on_every_queue();
	take_an_event();
	stop();
	for (int i = 0; i < CALLS; i++)
		CHECK(called[i]);
	puts("passed");
	return 0;
}

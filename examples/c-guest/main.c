/* A verbs program as they were written for HermitCore, with no C library. It writes from one
   physically scattered buffer to another, and waits for a message's completion event. */
#include "kernel.h"

#define CHECK(condition) ((condition) ? (void)0 : verbring_abort("failed: " #condition))

enum { LENGTH = 3 * 4096 + 17, EINVAL = 22 };

static void connect_to_itself(struct ibv_qp *qp, uint16_t lid)
{
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_INIT,
		.port_num = 1,
		.qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
		.path_mtu = IBV_MTU_1024,
		.dest_qp_num = qp->qp_num,
		.ah_attr = { .dlid = lid, .port_num = 1 },
	};

	CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	attr.qp_state = IBV_QPS_RTR;
	CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
			     IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	attr.qp_state = IBV_QPS_RTS;
	CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
			     IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
}

int main(void)
{
	uint8_t *source = (uint8_t *)SCATTERED + 99, *target = source + 9 * 4096;
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_port_attr port;

	CHECK(devices && devices[0]);
	struct ibv_context *context = ibv_open_device(devices[0]);
	CHECK(context && !ibv_query_port(context, 1, &port));
	struct ibv_pd *pd = ibv_alloc_pd(context);
	struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
	struct ibv_cq *cq = ibv_create_cq(context, 4, NULL, channel, 0), *announced;
	CHECK(pd && channel && cq);
	CHECK(!ibv_create_cq(context, 0, NULL, NULL, 0) && *verbring_errno() == EINVAL);
	struct ibv_mr *mr = ibv_reg_mr(pd, source, 16 * 4096, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
	struct ibv_qp_init_attr init = { .send_cq = cq, .recv_cq = cq, .cap = { 2, 1, 1, 1, 0 }, .qp_type = IBV_QPT_RC };
	struct ibv_qp *qp = ibv_create_qp(pd, &init);
	CHECK(mr && qp);
	connect_to_itself(qp, port.lid);

	for (int i = 0; i < LENGTH; i++)
		source[i] = i % 251 + 1;
	struct ibv_sge sge = { (uintptr_t)source, LENGTH, mr->lkey };
	struct ibv_recv_wr receive = { .wr_id = 7 }, *bad_receive;
	struct ibv_send_wr send = { .opcode = IBV_WR_SEND }, *bad_send;
	struct ibv_send_wr write = {
		.next = &send,
		.sg_list = &sge,
		.num_sge = 1,
		.opcode = IBV_WR_RDMA_WRITE,
		.wr.rdma = { (uintptr_t)guest_to_host((size_t)target), mr->rkey },
	};
	struct ibv_wc wc;
	void *cq_context;

	CHECK(!ibv_req_notify_cq(cq, 0) && !ibv_post_recv(qp, &receive, &bad_receive));
	CHECK(!ibv_post_send(qp, &write, &bad_send));
	CHECK(!ibv_get_cq_event(channel, &announced, &cq_context) && announced == cq);
	ibv_ack_cq_events(cq, 1);
	CHECK(ibv_poll_cq(cq, 1, &wc) == 1 && wc.wr_id == 7 && wc.status == IBV_WC_SUCCESS);
	for (int i = 0; i < LENGTH; i++)
		CHECK(target[i] == i % 251 + 1);

	CHECK(!ibv_destroy_qp(qp) && !ibv_dereg_mr(mr) && !ibv_destroy_cq(cq));
	CHECK(!ibv_destroy_comp_channel(channel) && !ibv_dealloc_pd(pd) && !ibv_close_device(context));
	print("wrote scattered bytes through ");
	print(ibv_get_device_name(devices[0]));
	print("\n");
	return 0;
}

/* Keeps traffic going until the device is removed, while another thread sleeps on a channel. */
#include "../../programs/api/rig.h"

#include <pthread.h>

static struct ibv_comp_channel *channel;

static void *sleep_for_a_receive(void *idle)
{
	struct ibv_cq *cq;
	void *unused;

	OK(ibv_get_cq_event(channel, &cq, &unused));
	ibv_ack_cq_events(cq, 1);
	CHECK(cq == idle);
	COMPLETES(cq, 7, WR_FLUSH_ERR);
	return NULL;
}

/* Until a post or a poll fails. Completions must stay in order, and none succeed after a flush. */
static void stream(struct ibv_qp *qp, struct ibv_cq *cq)
{
	struct ibv_sge sge = { (uintptr_t)memory.out, 8, mr->lkey };
	struct ibv_send_wr *bad, wr = {
		.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE,
		.send_flags = IBV_SEND_SIGNALED, .wr.rdma = { (uintptr_t)memory.in, mr->rkey },
	};
	int count, refusal = 0, flushed = 0;
	uint64_t completed = 0;
	struct ibv_wc wc;

	while ((count = ibv_poll_cq(cq, 1, &wc)) >= 0) {
		if (count) {
			EQUAL(wc.wr_id, completed++);
			flushed |= wc.status != IBV_WC_SUCCESS;
			EQUAL(wc.status, flushed ? IBV_WC_WR_FLUSH_ERR : IBV_WC_SUCCESS);
			if (completed == 20) {
				puts("under way");
				fflush(stdout);
			}
		}
		if (!refusal && wr.wr_id < completed + DEPTH)
			wr.wr_id += !(refusal = ibv_post_send(qp, &wr, &bad));
	}
	/* Through a ring, the first posts after the failure may still be accepted. */
	while (!refusal || refusal == ENOMEM)
		refusal = ibv_post_send(qp, &wr, &bad);
	EQUAL(refusal, EIO);
}

int main(void)
{
	struct ibv_async_event event;
	struct ibv_cq *busy, *idle;
	struct ibv_qp *qp;
	pthread_t sleeper;

	open_device(NULL);
	channel = MADE(ibv_create_comp_channel(context));
	busy = create_cq();
	idle = MADE(ibv_create_cq(context, DEPTH, NULL, channel, 0));
	qp = looped(describe(IBV_QPT_RC, busy, idle));
	receive(qp, 7);
	OK(ibv_req_notify_cq(idle, 0));
	OK(pthread_create(&sleeper, NULL, sleep_for_a_receive, idle));

	stream(qp, busy);
	OK(pthread_join(sleeper, NULL));
	do {
		OK(ibv_get_async_event(context, &event));
		ibv_ack_async_event(&event);
	} while (event.event_type != IBV_EVENT_DEVICE_FATAL);

	OK(ibv_destroy_qp(qp));
	OK(ibv_destroy_cq(busy));
	OK(ibv_destroy_cq(idle));
	OK(ibv_destroy_comp_channel(channel));
	OK(ibv_dereg_mr(mr));
	OK(ibv_dealloc_pd(pd));
	OK(ibv_close_device(context));
	puts("passed");
}

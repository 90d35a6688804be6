/* Each verb fails in the way that its manual page gives. */
#include "rig.h"

#include <sys/mman.h>

static struct ibv_cq *cq;
static struct ibv_qp *qp;

static void some_return_null(void)
{
	void *gone = mmap(NULL, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct ibv_qp_init_attr_ex init = describe(IBV_QPT_RC, cq, cq);

	NOT_MADE(ibv_reg_mr(pd, gone, 4096, IBV_ACCESS_LOCAL_WRITE), EFAULT);
	OK(munmap(gone, 4096));
	NOT_MADE(ibv_reg_mr(pd, gone, 4096, 0), EFAULT);
	NOT_MADE(ibv_reg_mr(pd, &memory, 8, IBV_ACCESS_REMOTE_WRITE), EINVAL);
	NOT_MADE(ibv_create_cq(context, 0, NULL, NULL, 0), EINVAL);
	NOT_MADE(ibv_create_cq(context, 1, NULL, NULL, context->num_comp_vectors), EINVAL);
	NOT_MADE(ibv_create_ah(pd, &(struct ibv_ah_attr){ .port_num = 9 }), EINVAL);
	NOT_MADE(ibv_alloc_mw(pd, 3), EINVAL);
	NOT_MADE(ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { -1, 1, 0 } }), EINVAL);
	init.cap.max_send_wr = -1;
	NOT_MADE(ibv_create_qp_ex(context, &init), EINVAL);
	init = describe(IBV_QPT_RC, NULL, cq);
	NOT_MADE(ibv_create_qp_ex(context, &init), EINVAL);
}

static void some_return_minus_one(void)
{
	union ibv_gid gid;
	__be16 pkey;
	struct ibv_ah_attr address;

	MINUS_ONE(ibv_query_gid(context, 9, 0, &gid), EINVAL);
	MINUS_ONE(ibv_query_gid(context, 1, -1, &gid), EINVAL);
	MINUS_ONE(ibv_query_pkey(context, 1, 9, &pkey), EINVAL);
	MINUS_ONE(ibv_get_pkey_index(context, 1, 0x1234), ENOENT);
	MINUS_ONE(ibv_init_ah_from_wc(context, 9, &(struct ibv_wc){ 0 }, NULL, &address), EINVAL);
}

static void some_return_the_number(void)
{
	struct ibv_port_attr port;
	struct ibv_gid_entry entry;
	union ibv_gid group = { .raw = { 0xff } };
	struct ibv_recv_wr *bad_receive, too_long = { .num_sge = 3 };
	struct ibv_send_wr *bad, unknown = { .opcode = IBV_WR_TSO };
	struct ibv_send_wr good = {
		.wr_id = 1, .next = &unknown, .opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED,
	};

	EQUAL(ibv_query_port(context, 9, &port), EINVAL);
	EQUAL(ibv_query_gid_ex(context, 1, 1, &entry, 0), ENODATA);
	EQUAL(ibv_query_gid_table(context, &entry, 0, 0), -EINVAL);
	EQUAL(ibv_dealloc_pd(pd), EBUSY);
	EQUAL(ibv_destroy_cq(cq), EBUSY);
	EQUAL(ibv_attach_mcast(qp, &group, 0xc001), EINVAL);
	EQUAL(ibv_detach_mcast(qp, &group, 0xc001), EINVAL);
	EQUAL(ibv_post_recv(qp, &too_long, &bad_receive), EINVAL);
	EQUAL(ibv_post_send(qp, &good, &bad), EINVAL);
	CHECK(bad == &unknown && bad_receive == &too_long);
	COMPLETES(cq, 1, SUCCESS);
}

static void nothing_is_not_an_error(void)
{
	struct ibv_send_wr *bad;
	struct ibv_recv_wr *bad_receive;

	OK(ibv_post_send(qp, NULL, &bad));
	OK(ibv_post_recv(qp, NULL, &bad_receive));
	OK(ibv_poll_cq(cq, 0, NULL));
	OK(ibv_req_notify_cq(cq, 0));
	ibv_ack_cq_events(cq, 0);
	OK(ibv_dereg_mr(MADE(ibv_reg_mr(pd, NULL, 0, 0))));
	OK(ibv_close_device(MADE(ibv_open_device(context->device))));
	write_to(qp, 2, memory.in, mr->rkey);
	COMPLETES(cq, 2, SUCCESS);
}

static void newer_verbs_are_not_supported(void)
{
	struct ibv_srq_init_attr_ex tags = {
		.attr = { 1, 1, 0 }, .srq_type = IBV_SRQT_TM, .pd = pd, .cq = cq, .tm_cap = { 1, 1 },
		.comp_mask = (IBV_SRQ_INIT_ATTR_RESERVED - 1) & ~IBV_SRQ_INIT_ATTR_XRCD,
	};
	struct ibv_cq_init_attr_ex wall_clock = {
		.cqe = 1, .wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK,
	};
	struct ibv_parent_domain_init_attr parent = { .pd = pd };
	struct ibv_device_attr_ex device;
	struct ibv_ece ece = { 0 };

	NOT_MADE(ibv_reg_mr(pd, &memory, 8, IBV_ACCESS_ON_DEMAND), EOPNOTSUPP);
	NOT_MADE(ibv_reg_dmabuf_mr(pd, 0, 8, 0, -1, 0), EOPNOTSUPP);
	NOT_MADE(ibv_alloc_null_mr(pd), EOPNOTSUPP);
	NOT_MADE(ibv_alloc_dm(context, &(struct ibv_alloc_dm_attr){ .length = 8 }), EOPNOTSUPP);
	NOT_MADE(ibv_alloc_td(context, &(struct ibv_td_init_attr){ 0 }), EOPNOTSUPP);
	NOT_MADE(ibv_alloc_parent_domain(context, &parent), EOPNOTSUPP);
	NOT_MADE(ibv_create_counters(context, &(struct ibv_counters_init_attr){ 0 }), EOPNOTSUPP);
	NOT_MADE(ibv_create_srq_ex(context, &tags), EOPNOTSUPP);
	NOT_MADE(ibv_create_cq_ex(context, &wall_clock), EOPNOTSUPP);
	NOT_MADE(ibv_import_device(context->cmd_fd), EOPNOTSUPP);
	NOT_MADE(ibv_import_pd(context, pd->handle), EOPNOTSUPP);
	EQUAL(ibv_advise_mr(pd, IBV_ADVISE_MR_ADVICE_PREFETCH, 0, NULL, 0), EOPNOTSUPP);
	EQUAL(ibv_modify_cq(cq, &(struct ibv_modify_cq_attr){ 0 }), EOPNOTSUPP);
	EQUAL(ibv_modify_qp_rate_limit(qp, &(struct ibv_qp_rate_limit_attr){ 0 }), EOPNOTSUPP);
	EQUAL(ibv_query_ece(qp, &ece), EOPNOTSUPP);
	EQUAL(ibv_set_ece(qp, &ece), EOPNOTSUPP);

	OK(ibv_query_device_ex(context, NULL, memset(&device, 0xa5, sizeof(device))));
	EQUAL(device.odp_caps.general_caps | device.max_dm_size | device.tm_caps.max_num_tags, 0);
	EQUAL(device.phys_port_cnt_ex, 1);
}

static void the_software_adapter_has_no_ethernet(void)
{
	struct ibv_wq_init_attr queue = { .max_wr = 1, .max_sge = 1, .pd = pd, .cq = cq };
	struct ibv_qp_init_attr_ex raw = describe(IBV_QPT_RAW_PACKET, cq, cq);
	struct ibv_flow_attr rule = { .size = sizeof(rule), .port = 1 };

	NOT_MADE(ibv_create_wq(context, &queue), EOPNOTSUPP);
	NOT_MADE(ibv_create_qp_ex(context, &raw), EOPNOTSUPP);
	NOT_MADE(ibv_create_flow(looped(describe(IBV_QPT_UD, cq, cq)), &rule), EOPNOTSUPP);
}

int main(void)
{
	open_device(NULL);
	cq = create_cq();
	qp = looped(describe(IBV_QPT_RC, cq, cq));
	some_return_null();
	some_return_minus_one();
	some_return_the_number();
	nothing_is_not_an_error();
	newer_verbs_are_not_supported();
	the_software_adapter_has_no_ethernet();
	puts("passed");
}

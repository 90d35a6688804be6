/* The function tables have entries where the header has them. The other programs call them. */
#include "rig.h"

#define COUNT(...) (sizeof((void *[]){ __VA_ARGS__ }) / sizeof(void *))
/* Between `first` and `end`, exactly the functions that are listed exist. */
#define HOLDS(first, end, ...) do { \
	EQUAL(filled((void *[]){ __VA_ARGS__ }, COUNT(__VA_ARGS__)), COUNT(__VA_ARGS__)); \
	EQUAL(filled(first, ((char *)(end) - (char *)(first)) / sizeof(void *)), COUNT(__VA_ARGS__)); \
} while (0)

static int filled(const void *table, size_t length)
{
	int count = 0;

	for (void *entry; length--; count += entry != NULL)
		memcpy(&entry, (void *const *)table + length, sizeof(entry));
	return count;
}

int main(void)
{
	open_device(NULL);
	struct ibv_context_ops *o = &context->ops;
	HOLDS(o, o + 1, o->alloc_mw, o->bind_mw, o->dealloc_mw, o->poll_cq, o->req_notify_cq,
	      o->post_srq_recv, o->post_send, o->post_recv);

	struct verbs_context *v = MADE(verbs_get_ctx(context));
	EQUAL(v->sz, sizeof(*v));
	HOLDS(v, &v->sz, v->destroy_rwq_ind_table, v->create_rwq_ind_table, v->destroy_wq,
	      v->modify_wq, v->create_wq, v->query_rt_values, v->create_cq_ex, v->query_device_ex,
	      v->ibv_destroy_flow, v->ibv_create_flow, v->open_qp, v->create_qp_ex, v->get_srq_num,
	      v->create_srq_ex, v->open_xrcd, v->close_xrcd);

	struct ibv_cq_ex *c = MADE(ibv_create_cq_ex(context, &(struct ibv_cq_init_attr_ex){ .cqe = 1 }));
	HOLDS(&c->start_poll, c + 1, c->start_poll, c->next_poll, c->end_poll, c->read_opcode,
	      c->read_vendor_err, c->read_byte_len, c->read_imm_data, c->read_qp_num, c->read_src_qp,
	      c->read_wc_flags, c->read_slid, c->read_sl, c->read_dlid_path_bits,
	      c->read_completion_ts, c->read_cvlan, c->read_flow_tag);

	struct ibv_qp_init_attr_ex init = describe(IBV_QPT_RC, create_cq(), create_cq());
	init.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
	struct ibv_qp_ex *q = MADE(ibv_qp_to_qp_ex(looped(init)));
	EQUAL(filled(&q->wr_atomic_cmp_swp, 21), 21);
	CHECK((void *)(&q->wr_atomic_cmp_swp + 20) == &q->wr_atomic_write);
	puts("passed");
}

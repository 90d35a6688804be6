/* A part of verbring.h: the verbs. */

struct ibv_device **ibv_get_device_list(int *count);
void ibv_free_device_list(struct ibv_device **list);
const char *ibv_get_device_name(struct ibv_device *device);
unsigned long long ibv_get_device_guid(struct ibv_device *device);
struct ibv_context *ibv_open_device(struct ibv_device *device);
int ibv_close_device(struct ibv_context *context);
int ibv_fork_init(void);
int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr);
int ibv_query_port(struct ibv_context *context, uint8_t port, struct ibv_port_attr *attr);
int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid);
int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, uint16_t *pkey);
int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event);
void ibv_ack_async_event(struct ibv_async_event *event);

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context);
int ibv_dealloc_pd(struct ibv_pd *pd);
struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *start, size_t length, int access);
struct ibv_mr *ibv_reg_mr_iova(struct ibv_pd *pd, void *start, size_t length, uint64_t iova, int access);
int ibv_rereg_mr(struct ibv_mr *mr, int flags, struct ibv_pd *pd, void *start, size_t length, int access);
int ibv_dereg_mr(struct ibv_mr *mr);

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context);
int ibv_destroy_comp_channel(struct ibv_comp_channel *channel);
struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *cq_context, struct ibv_comp_channel *channel, int vector);
int ibv_resize_cq(struct ibv_cq *cq, int entries);
int ibv_destroy_cq(struct ibv_cq *cq);
int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **cq_context);
void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count);

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *init);
int ibv_modify_srq(struct ibv_srq *srq, struct ibv_srq_attr *attr, int mask);
int ibv_query_srq(struct ibv_srq *srq, struct ibv_srq_attr *attr);
int ibv_destroy_srq(struct ibv_srq *srq);
struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *init);
int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask);
int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask, struct ibv_qp_init_attr *init);
int ibv_destroy_qp(struct ibv_qp *qp);

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr);
int ibv_init_ah_from_wc(struct ibv_context *context, uint8_t port, struct ibv_wc *wc, struct ibv_grh *grh, struct ibv_ah_attr *attr);
struct ibv_ah *ibv_create_ah_from_wc(struct ibv_pd *pd, struct ibv_wc *wc, struct ibv_grh *grh, uint8_t port);
int ibv_destroy_ah(struct ibv_ah *ah);
int ibv_attach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid);
int ibv_detach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid);
int ibv_resolve_eth_l2_from_gid(struct ibv_context *context, struct ibv_ah_attr *attr, uint8_t mac[6], uint16_t *vlan);

const char *ibv_wc_status_str(enum ibv_wc_status status);
const char *ibv_node_type_str(enum ibv_node_type type);
const char *ibv_port_state_str(enum ibv_port_state state);
const char *ibv_event_type_str(enum ibv_event_type type);
int ibv_rate_to_mult(enum ibv_rate rate);
int ibv_rate_to_mbps(enum ibv_rate rate);
enum ibv_rate mult_to_ibv_rate(int mult);
enum ibv_rate mbps_to_ibv_rate(int mbps);

/* As in libibverbs, each of these is a function whose pointer lies so many bytes from an object. */
#define VERBRING_VERB(type, name, parameters, object, offset, arguments) \
	static inline type name parameters \
	{ \
		return (*(type (**) parameters)((char *)(object) + (offset))) arguments; \
	}
#define VERBRING_FIELD(type, name, offset) \
	VERBRING_VERB(type, ibv_wc_read_##name, (struct ibv_cq_ex *cq), cq, offset, (cq))

VERBRING_VERB(int, ibv_post_send, (struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad),
	      qp->context, 208, (qp, wr, bad))
VERBRING_VERB(int, ibv_post_recv, (struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad),
	      qp->context, 216, (qp, wr, bad))
VERBRING_VERB(int, ibv_post_srq_recv, (struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad),
	      srq->context, 168, (srq, wr, bad))
VERBRING_VERB(int, ibv_post_wq_recv, (struct ibv_wq *wq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad),
	      wq, 48, (wq, wr, bad))
VERBRING_VERB(int, ibv_poll_cq, (struct ibv_cq *cq, int room, struct ibv_wc *wc),
	      cq->context, 96, (cq, room, wc))
VERBRING_VERB(int, ibv_req_notify_cq, (struct ibv_cq *cq, int solicited_only),
	      cq->context, 104, (cq, solicited_only))
VERBRING_VERB(struct ibv_mw *, ibv_alloc_mw, (struct ibv_pd *pd, enum ibv_mw_type kind),
	      pd->context, 64, (pd, kind))
VERBRING_VERB(int, ibv_bind_mw, (struct ibv_qp *qp, struct ibv_mw *mw, struct ibv_mw_bind *bind),
	      qp->context, 72, (qp, mw, bind))
VERBRING_VERB(int, ibv_dealloc_mw, (struct ibv_mw *mw), mw->context, 80, (mw))
VERBRING_VERB(struct ibv_xrcd *, ibv_open_xrcd, (struct ibv_context *context, struct ibv_xrcd_init_attr *init),
	      context, -32, (context, init))
VERBRING_VERB(int, ibv_close_xrcd, (struct ibv_xrcd *xrcd), xrcd->context, -24, (xrcd))
VERBRING_VERB(struct ibv_srq *, ibv_create_srq_ex, (struct ibv_context *context, struct ibv_srq_init_attr_ex *init),
	      context, -40, (context, init))
VERBRING_VERB(int, ibv_get_srq_num, (struct ibv_srq *srq, uint32_t *number), srq->context, -48, (srq, number))
VERBRING_VERB(struct ibv_qp *, ibv_create_qp_ex, (struct ibv_context *context, struct ibv_qp_init_attr_ex *init),
	      context, -56, (context, init))
VERBRING_VERB(struct ibv_qp *, ibv_open_qp, (struct ibv_context *context, struct ibv_qp_open_attr *attr),
	      context, -64, (context, attr))
VERBRING_VERB(struct ibv_flow *, ibv_create_flow, (struct ibv_qp *qp, struct ibv_flow_attr *rule),
	      qp->context, -80, (qp, rule))
VERBRING_VERB(int, ibv_destroy_flow, (struct ibv_flow *flow), flow->context, -96, (flow))
VERBRING_VERB(int, verbring_query_device,
	      (struct ibv_context *context, const struct ibv_query_device_ex_input *input, struct ibv_device_attr_ex *attr, size_t size),
	      context, -104, (context, input, attr, size))
VERBRING_VERB(struct ibv_cq_ex *, ibv_create_cq_ex, (struct ibv_context *context, struct ibv_cq_init_attr_ex *init),
	      context, -120, (context, init))
VERBRING_VERB(int, ibv_query_rt_values_ex, (struct ibv_context *context, struct ibv_values_ex *values),
	      context, -128, (context, values))
VERBRING_VERB(struct ibv_wq *, ibv_create_wq, (struct ibv_context *context, struct ibv_wq_init_attr *init),
	      context, -136, (context, init))
VERBRING_VERB(int, ibv_modify_wq, (struct ibv_wq *wq, struct ibv_wq_attr *attr), wq->context, -144, (wq, attr))
VERBRING_VERB(int, ibv_destroy_wq, (struct ibv_wq *wq), wq->context, -152, (wq))
VERBRING_VERB(struct ibv_rwq_ind_table *, ibv_create_rwq_ind_table,
	      (struct ibv_context *context, struct ibv_rwq_ind_table_init_attr *init), context, -160, (context, init))
VERBRING_VERB(int, ibv_destroy_rwq_ind_table, (struct ibv_rwq_ind_table *table), table->context, -168, (table))
VERBRING_VERB(int, ibv_start_poll, (struct ibv_cq_ex *cq, struct ibv_poll_cq_attr *attr), cq, 144, (cq, attr))
VERBRING_VERB(int, ibv_next_poll, (struct ibv_cq_ex *cq), cq, 152, (cq))
VERBRING_FIELD(enum ibv_wc_opcode, opcode, 168)
VERBRING_FIELD(uint32_t, vendor_err, 176)
VERBRING_FIELD(uint32_t, byte_len, 184)
VERBRING_FIELD(uint32_t, imm_data, 192)
VERBRING_FIELD(uint32_t, invalidated_rkey, 192)
VERBRING_FIELD(uint32_t, qp_num, 200)
VERBRING_FIELD(uint32_t, src_qp, 208)
VERBRING_FIELD(unsigned, wc_flags, 216)
VERBRING_FIELD(uint32_t, slid, 224)
VERBRING_FIELD(uint8_t, sl, 232)
VERBRING_FIELD(uint8_t, dlid_path_bits, 240)
VERBRING_FIELD(uint64_t, completion_ts, 248)
VERBRING_FIELD(uint16_t, cvlan, 256)
VERBRING_FIELD(uint32_t, flow_tag, 264)

#undef VERBRING_FIELD
#undef VERBRING_VERB

static inline void ibv_end_poll(struct ibv_cq_ex *cq)
{
	(*(void (**)(struct ibv_cq_ex *))((char *)cq + 160))(cq);
}

static inline int ibv_query_device_ex(struct ibv_context *context, const struct ibv_query_device_ex_input *input,
				      struct ibv_device_attr_ex *attr)
{
	return verbring_query_device(context, input, attr, sizeof(*attr));
}

static inline struct ibv_cq *ibv_cq_ex_to_cq(struct ibv_cq_ex *cq)
{
	return (struct ibv_cq *)cq;
}

static inline uint32_t ibv_inc_rkey(uint32_t rkey)
{
	return rkey - (uint8_t)rkey + (uint8_t)(rkey + 1);
}

static inline int ibv_is_qpt_supported(uint32_t types, enum ibv_qp_type type)
{
	return types >> type & 1;
}

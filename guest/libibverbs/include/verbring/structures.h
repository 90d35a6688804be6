/* A part of verbring.h: the structures of the verbs. Numbers on the wire are in network byte order. */

/* Objects. Only the library makes them, and they are larger than they seem. Descriptors are -1. */

struct ibv_device {
	void *_ops[2];
	enum ibv_node_type node_type;
	enum ibv_transport_type transport_type;
	char name[64], dev_name[64], dev_path[256], ibdev_path[256];
};
struct ibv_context { struct ibv_device *device; void *ops[32]; int cmd_fd, async_fd, num_comp_vectors; };
struct ibv_pd { struct ibv_context *context; uint32_t handle; };
struct ibv_xrcd { struct ibv_context *context; };
struct ibv_ah { struct ibv_context *context; struct ibv_pd *pd; uint32_t handle; };
struct ibv_comp_channel { struct ibv_context *context; int fd, refcnt; };
struct ibv_srq { struct ibv_context *context; void *srq_context; struct ibv_pd *pd; uint32_t handle; };
struct ibv_flow { uint32_t comp_mask; struct ibv_context *context; uint32_t handle; };
struct ibv_rwq_ind_table { struct ibv_context *context; int ind_tbl_handle, ind_tbl_num; };
struct ibv_mr {
	struct ibv_context *context;
	struct ibv_pd *pd;
	void *addr;
	size_t length;
	uint32_t handle, lkey, rkey;
};
struct ibv_mw {
	struct ibv_context *context;
	struct ibv_pd *pd;
	uint32_t rkey, handle;
	enum ibv_mw_type type;
};
struct ibv_cq {
	struct ibv_context *context;
	struct ibv_comp_channel *channel;
	void *cq_context;
	uint32_t handle;
	int cqe;
};
struct ibv_cq_ex {
	struct ibv_context *context;
	struct ibv_comp_channel *channel;
	void *cq_context;
	uint32_t handle;
	int cqe;
	uint32_t mutex[24], comp_mask;
	enum ibv_wc_status status;
	uint64_t wr_id;
};
struct ibv_qp {
	struct ibv_context *context;
	void *qp_context;
	struct ibv_pd *pd;
	struct ibv_cq *send_cq, *recv_cq;
	struct ibv_srq *srq;
	uint32_t handle, qp_num;
	enum ibv_qp_state state;
	enum ibv_qp_type qp_type;
};
struct ibv_wq {
	struct ibv_context *context;
	void *wq_context;
	struct ibv_pd *pd;
	struct ibv_cq *cq;
	uint32_t wq_num, handle;
	enum ibv_wq_state state;
	enum ibv_wq_type wq_type;
};

/* Devices, ports and addresses. */

struct ibv_device_attr {
	char fw_ver[64];
	uint64_t node_guid, sys_image_guid, max_mr_size, page_size_cap;
	uint32_t vendor_id, vendor_part_id, hw_ver;
	int max_qp, max_qp_wr;
	unsigned device_cap_flags;
	int max_sge, max_sge_rd, max_cq, max_cqe, max_mr, max_pd, max_qp_rd_atom, max_ee_rd_atom;
	int max_res_rd_atom, max_qp_init_rd_atom, max_ee_init_rd_atom;
	enum ibv_atomic_cap atomic_cap;
	int max_ee, max_rdd, max_mw, max_raw_ipv6_qp, max_raw_ethy_qp, max_mcast_grp, max_mcast_qp_attach;
	int max_total_mcast_qp_attach, max_ah, max_fmr, max_map_per_fmr, max_srq, max_srq_wr, max_srq_sge;
	uint16_t max_pkeys;
	uint8_t local_ca_ack_delay, phys_port_cnt;
};
struct ibv_query_device_ex_input { uint32_t comp_mask; };
struct ibv_device_attr_ex {
	struct ibv_device_attr orig_attr;
	uint32_t comp_mask;
	struct {
		uint64_t general_caps;
		struct { uint32_t rc_odp_caps, uc_odp_caps, ud_odp_caps; } per_transport_caps;
	} odp_caps;
	uint64_t completion_timestamp_mask, hca_core_clock, device_cap_flags_ex;
	struct { uint32_t max_tso, supported_qpts; } tso_caps;
	struct {
		uint32_t supported_qpts, max_rwq_indirection_tables, max_rwq_indirection_table_size;
		uint64_t rx_hash_fields_mask;
		uint8_t rx_hash_function;
	} rss_caps;
	uint32_t max_wq_type_rq;
	struct { uint32_t qp_rate_limit_min, qp_rate_limit_max, supported_qpts; } packet_pacing_caps;
	uint32_t raw_packet_caps;
};
struct ibv_values_ex { uint32_t comp_mask; struct { long tv_sec, tv_nsec; } raw_clock; };
struct ibv_port_attr {
	enum ibv_port_state state;
	enum ibv_mtu max_mtu, active_mtu;
	int gid_tbl_len;
	uint32_t port_cap_flags, max_msg_sz, bad_pkey_cntr, qkey_viol_cntr;
	uint16_t pkey_tbl_len, lid, sm_lid;
	uint8_t lmc, max_vl_num, sm_sl, subnet_timeout, init_type_reply, active_width, active_speed;
	uint8_t phys_state, link_layer, flags;
};
struct ibv_async_event {
	union { struct ibv_cq *cq; struct ibv_qp *qp; struct ibv_srq *srq; struct ibv_wq *wq; int port_num; } element;
	enum ibv_event_type event_type;
};
union ibv_gid { uint8_t raw[16]; struct { uint64_t subnet_prefix, interface_id; } global; };
struct ibv_global_route { union ibv_gid dgid; uint32_t flow_label; uint8_t sgid_index, hop_limit, traffic_class; };
struct ibv_grh { uint32_t version_tclass_flow; uint16_t paylen; uint8_t next_hdr, hop_limit; union ibv_gid sgid, dgid; };
struct ibv_ah_attr {
	struct ibv_global_route grh;
	uint16_t dlid;
	uint8_t sl, src_path_bits, static_rate, is_global, port_num;
};

/* Requests and completions. */

struct ibv_sge { uint64_t addr; uint32_t length, lkey; };
struct ibv_recv_wr { uint64_t wr_id; struct ibv_recv_wr *next; struct ibv_sge *sg_list; int num_sge; };
struct ibv_mw_bind_info { struct ibv_mr *mr; uint64_t addr, length; unsigned mw_access_flags; };
struct ibv_mw_bind { uint64_t wr_id; unsigned send_flags; struct ibv_mw_bind_info bind_info; };
struct ibv_send_wr {
	uint64_t wr_id;
	struct ibv_send_wr *next;
	struct ibv_sge *sg_list;
	int num_sge;
	enum ibv_wr_opcode opcode;
	unsigned send_flags;
	union { uint32_t imm_data, invalidate_rkey; };
	union {
		struct { uint64_t remote_addr; uint32_t rkey; } rdma;
		struct { uint64_t remote_addr, compare_add, swap; uint32_t rkey; } atomic;
		struct { struct ibv_ah *ah; uint32_t remote_qpn, remote_qkey; } ud;
	} wr;
	union { struct { uint32_t remote_srqn; } xrc; } qp_type;
	union {
		struct { struct ibv_mw *mw; uint32_t rkey; struct ibv_mw_bind_info bind_info; } bind_mw;
		struct { void *hdr; uint16_t hdr_sz, mss; } tso;
	};
};
struct ibv_wc {
	uint64_t wr_id;
	enum ibv_wc_status status;
	enum ibv_wc_opcode opcode;
	uint32_t vendor_err, byte_len;
	union { uint32_t imm_data, invalidated_rkey; };
	uint32_t qp_num, src_qp;
	unsigned wc_flags;
	uint16_t pkey_index, slid;
	uint8_t sl, dlid_path_bits;
};
struct ibv_poll_cq_attr { uint32_t comp_mask; };

/* Queues. */

struct ibv_cq_init_attr_ex {
	uint32_t cqe;
	void *cq_context;
	struct ibv_comp_channel *channel;
	uint32_t comp_vector;
	uint64_t wc_flags;
	uint32_t comp_mask, flags;
};
struct ibv_xrcd_init_attr { uint32_t comp_mask; int fd, oflags; };
struct ibv_srq_attr { uint32_t max_wr, max_sge, srq_limit; };
struct ibv_srq_init_attr { void *srq_context; struct ibv_srq_attr attr; };
struct ibv_srq_init_attr_ex {
	void *srq_context;
	struct ibv_srq_attr attr;
	uint32_t comp_mask;
	enum ibv_srq_type srq_type;
	struct ibv_pd *pd;
	struct ibv_xrcd *xrcd;
	struct ibv_cq *cq;
};
struct ibv_qp_cap { uint32_t max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data; };
struct ibv_qp_init_attr {
	void *qp_context;
	struct ibv_cq *send_cq, *recv_cq;
	struct ibv_srq *srq;
	struct ibv_qp_cap cap;
	enum ibv_qp_type qp_type;
	int sq_sig_all;
};
struct ibv_rx_hash_conf { uint8_t rx_hash_function, rx_hash_key_len, *rx_hash_key; uint64_t rx_hash_fields_mask; };
struct ibv_qp_init_attr_ex {
	void *qp_context;
	struct ibv_cq *send_cq, *recv_cq;
	struct ibv_srq *srq;
	struct ibv_qp_cap cap;
	enum ibv_qp_type qp_type;
	int sq_sig_all;
	uint32_t comp_mask;
	struct ibv_pd *pd;
	struct ibv_xrcd *xrcd;
	uint32_t create_flags;
	uint16_t max_tso_header;
	struct ibv_rwq_ind_table *rwq_ind_tbl;
	struct ibv_rx_hash_conf rx_hash_conf;
	uint32_t source_qpn;
};
struct ibv_qp_open_attr { uint32_t comp_mask, qp_num; struct ibv_xrcd *xrcd; void *qp_context; enum ibv_qp_type qp_type; };
struct ibv_qp_attr {
	enum ibv_qp_state qp_state, cur_qp_state;
	enum ibv_mtu path_mtu;
	enum ibv_mig_state path_mig_state;
	uint32_t qkey, rq_psn, sq_psn, dest_qp_num;
	unsigned qp_access_flags;
	struct ibv_qp_cap cap;
	struct ibv_ah_attr ah_attr, alt_ah_attr;
	uint16_t pkey_index, alt_pkey_index;
	uint8_t en_sqd_async_notify, sq_draining, max_rd_atomic, max_dest_rd_atomic, min_rnr_timer, port_num;
	uint8_t timeout, retry_cnt, rnr_retry, alt_port_num, alt_timeout;
	uint32_t rate_limit;
};

/* Ethernet. A flow rule's specifications follow it in memory. */

struct ibv_wq_init_attr {
	void *wq_context;
	enum ibv_wq_type wq_type;
	uint32_t max_wr, max_sge;
	struct ibv_pd *pd;
	struct ibv_cq *cq;
	uint32_t comp_mask, create_flags;
};
struct ibv_wq_attr { uint32_t attr_mask; enum ibv_wq_state wq_state, curr_wq_state; uint32_t flags, flags_mask; };
struct ibv_rwq_ind_table_init_attr { uint32_t log_ind_tbl_size; struct ibv_wq **ind_tbl; uint32_t comp_mask; };
struct ibv_flow_attr {
	uint32_t comp_mask;
	enum ibv_flow_attr_type type;
	uint16_t size, priority;
	uint8_t num_of_specs, port;
	uint32_t flags;
};
struct ibv_flow_eth_filter { uint8_t dst_mac[6], src_mac[6]; uint16_t ether_type, vlan_tag; };
struct ibv_flow_ipv4_filter { uint32_t src_ip, dst_ip; };
struct ibv_flow_ipv4_ext_filter { uint32_t src_ip, dst_ip; uint8_t proto, tos, ttl, flags; };
struct ibv_flow_ipv6_filter {
	uint8_t src_ip[16], dst_ip[16];
	uint32_t flow_label;
	uint8_t next_hdr, traffic_class, hop_limit;
};
struct ibv_flow_tcp_udp_filter { uint16_t dst_port, src_port; };
struct ibv_flow_spec_eth { enum ibv_flow_spec_type type; uint16_t size; struct ibv_flow_eth_filter val, mask; };
struct ibv_flow_spec_ipv4 { enum ibv_flow_spec_type type; uint16_t size; struct ibv_flow_ipv4_filter val, mask; };
struct ibv_flow_spec_ipv4_ext { enum ibv_flow_spec_type type; uint16_t size; struct ibv_flow_ipv4_ext_filter val, mask; };
struct ibv_flow_spec_ipv6 { enum ibv_flow_spec_type type; uint16_t size; struct ibv_flow_ipv6_filter val, mask; };
struct ibv_flow_spec_tcp_udp { enum ibv_flow_spec_type type; uint16_t size; struct ibv_flow_tcp_udp_filter val, mask; };
struct ibv_flow_spec_action_tag { enum ibv_flow_spec_type type; uint16_t size; uint32_t tag_id; };
struct ibv_flow_spec_action_drop { enum ibv_flow_spec_type type; uint16_t size; };

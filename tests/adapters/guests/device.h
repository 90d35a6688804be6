/* The programs of this folder also run natively, and on RoCE. */
#include "../../programs/api/rig.h"

/* Opens the device of this name, or the first, and finds the way to its port. */
static inline void open_named(const char *name)
{
	struct ibv_device **list = MADE(ibv_get_device_list(NULL)), **device = list;
	struct ibv_port_attr port;

	while (name && strcmp(ibv_get_device_name(MADE(*device)), name))
		device++;
	context = MADE(ibv_open_device(*device));
	ibv_free_device_list(list);
	pd = MADE(ibv_alloc_pd(context));
	mr = MADE(ibv_reg_mr(pd, &memory, sizeof(memory), RIGHTS));
	OK(ibv_query_port(context, 1, &port));
	here.dlid = port.lid;
	if (port.link_layer == IBV_LINK_LAYER_ETHERNET) {
		here.is_global = here.grh.hop_limit = here.grh.sgid_index = 1;
		OK(ibv_query_gid(context, 1, 1, &here.grh.dgid));
	}
}

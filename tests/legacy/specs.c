/* Prints each flow specification's type, its size, and whether it points to an object. */
#include <infiniband/verbs.h>
#include <stdio.h>

#define SPEC(type, name, pointer) \
	printf("%d %zu %d\n", IBV_FLOW_SPEC_##type, sizeof(struct ibv_flow_spec_##name), pointer)
#define FILTER(type, name) SPEC(type, name, 0), SPEC(type | IBV_FLOW_SPEC_INNER, name, 0)

int main(void)
{
	FILTER(ETH, eth);
	FILTER(IPV4, ipv4);
	FILTER(IPV6, ipv6);
	FILTER(IPV4_EXT, ipv4_ext);
	FILTER(ESP, esp);
	FILTER(TCP, tcp_udp);
	FILTER(UDP, tcp_udp);
	FILTER(VXLAN_TUNNEL, tunnel);
	FILTER(GRE, gre);
	FILTER(MPLS, mpls);
	SPEC(ACTION_TAG, action_tag, 0);
	SPEC(ACTION_DROP, action_drop, 0);
	SPEC(ACTION_HANDLE, action_handle, 1);
	SPEC(ACTION_COUNT, counter_action, 1);
}

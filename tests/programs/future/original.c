/* An invented release of libibverbs, to link against. A guest must never run any of it. */
#include <stdlib.h>

#define FUNCTION(name) void name(void) { abort(); }

FUNCTION(ibv_get_device_list)
FUNCTION(ibv_get_device_name)
FUNCTION(ibv_open_device)
FUNCTION(ibv_alloc_pd)
FUNCTION(ibv_create_novelty)
FUNCTION(ibv_export_novelty_fd)
FUNCTION(ibv_novelty_str)
FUNCTION(ibv_query_novelty)
FUNCTION(ibv_wr_opcode_str)
FUNCTION(ibv_cmd_create_novelty)
FUNCTION(ibv_query_gid_type)
FUNCTION(verbs_register_driver_999)

long verbs_novel_count;
char verbs_novel_flag;

/*
 * The guests' libmlx4.so.1, which refuses every direct verb.
 *
 * The original does not check whose objects it is given. It would take the guest's for its own,
 * write behind their ends, and report success.
 */
#include <errno.h>
#include <stddef.h>

int mlx4dv_init_obj(void)
{
	return EOPNOTSUPP;
}

int mlx4dv_query_device(void)
{
	return EOPNOTSUPP;
}

int mlx4dv_set_context_attr(void)
{
	return EOPNOTSUPP;
}

void *mlx4dv_create_qp(void)
{
	errno = EOPNOTSUPP;
	return NULL;
}

/* A library for the other guests to call. Tests find lines by the comments at their ends. */
int factor = 3;

static inline __attribute__((always_inline)) void store(int *place, int value)
{
	*place = value; /* store */
}

int scale(int value, int *result)
{
	int product = value * factor; /* multiply */
	store(result, product); /* call store */
	return product;
}

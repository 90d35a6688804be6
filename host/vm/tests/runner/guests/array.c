/* A program whose static data do not fit below 4 GiB. */
static volatile char array[5ul << 30];

int main(void)
{
	array[sizeof array - 1] = 7;
	return array[0] + array[sizeof array - 1];
}

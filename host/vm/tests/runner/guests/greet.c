/* Small enough to link in every mode, and as a library. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static __thread int forty = 40;

int answer(void)
{
	return (forty += 2);
}

int main(int count, char **arguments)
{
	printf("%s %s %d\n", arguments[count - 1], getenv("GREETING"), answer());
	return time(NULL) > 0 ? 7 : 1;
}

#include <verbring.h>

/* From here on, pages lie in physical memory in reverse order. */
#define SCATTERED (15 << 20)

void print(const char *text);
int main(void);

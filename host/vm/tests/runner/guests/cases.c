/* A guest with many cases. `cases NAME` runs one, and prints "ok" if it returns. */
#define _GNU_SOURCE
#include <alloca.h>
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <setjmp.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/shm.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define FAILS(call, error) CHECK((long)(call) == -1 && errno == (error))
#define CASE(name) void case_##name(void)
#define PAGE 4096
#define MIB (1l << 20)
#define RW (PROT_READ | PROT_WRITE)

static void fail(const char *file, int line, const char *condition)
{
	fprintf(stderr, "%s:%d: %s (errno %d)\n", file, line, condition, errno);
	_exit(1);
}

static char *map(size_t len, int flags)
{
	char *address = mmap(NULL, len, RW, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);
	CHECK(address != MAP_FAILED);
	return address;
}

/* Keeps the compiler from removing an allocation that nothing uses. */
static void *launder(void *volatile address)
{
	return address;
}

static int file_of(size_t len)
{
	int fd = memfd_create("case", 0);
	CHECK(fd >= 0 && !ftruncate(fd, len));
	return fd;
}

static pthread_t start(void *(*function)(void *), void *argument)
{
	pthread_t thread;
	CHECK(!pthread_create(&thread, NULL, function, argument));
	return thread;
}

static void *join(pthread_t thread)
{
	void *result;
	CHECK(!pthread_join(thread, &result));
	return result;
}

static void handle(int signal, void (*handler)(int, siginfo_t *, void *), int flags)
{
	struct sigaction action = { .sa_sigaction = handler, .sa_flags = flags | SA_SIGINFO };
	CHECK(!sigaction(signal, &action, NULL));
}

static void announce(const char *line)
{
	puts(line);
	fflush(stdout);
}

/* The address of the range that the runner has reserved, if any. */
static volatile uint64_t *mailbox;

#include "memory.c"
#include "faults.c"
#include "threads.c"
#include "signals.c"
#include "descriptors.c"
#include "devices.c"
#include "growth.c"
#include "moves.c"
#include "random.c"
#include "exec.c"

int main(int count, char **arguments)
{
	char name[64];
	snprintf(name, sizeof name, "case_%s", arguments[1]);
	void (*function)(void) = dlsym(RTLD_DEFAULT, name);
	CHECK(function);
	mailbox = count > 2 ? (void *)strtoul(arguments[2], NULL, 10) : NULL;
	function();
	puts("ok");
}

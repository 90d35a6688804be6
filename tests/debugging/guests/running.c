/* Keeps running in the way that its argument names. */
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { THREADS = 4, ROUNDS = 50 };

int scale(int value, int *result);

static volatile int is_done;
static int total;

static void count(int round)
{
	__atomic_fetch_add(&total, round, __ATOMIC_RELAXED);
}

static void *count_rounds(void *unused)
{
	for (int round = 1; round <= ROUNDS; round++)
		count(round);
	return unused;
}

/* Threads that meet one breakpoint at the same time. */
static void crowd(void)
{
	pthread_t threads[THREADS];
	for (int index = 0; index < THREADS; index++)
		pthread_create(&threads[index], NULL, count_rounds, NULL);
	for (int index = 0; index < THREADS; index++)
		pthread_join(threads[index], NULL);
	printf("total %d\n", total);
}

static void spin(void)
{
	puts("spinning");
	while (!is_done)
		;
	puts("done");
}

static void announce(int number)
{
	printf("signal %d\n", number);
}

static void signals(void)
{
	signal(SIGUSR1, announce);
	signal(SIGUSR2, announce);
	for (int round = 0; round < 3; round++)
		raise(SIGUSR1);
}

/* Instructions that leave the guest: a system call, a write to the wait port, which the runner
 * serves, and one to the doorbell, which KVM serves. */
static void exits(void)
{
	__asm__ volatile("mov $39, %%eax; at_syscall: syscall\n"
			 "mov $0x6a1, %%edx; out %%eax, %%dx\n"
			 "mov $0x6a0, %%edx; out %%eax, %%dx\n"
			 "nop; nop"
			 :
			 :
			 : "rax", "rcx", "rdx", "r11");
}

static double half(double value)
{
	return value / 2;
}

static void vectors(void)
{
	double lanes[4] = { 1, 2, 3, half(8) };
	__asm__ volatile("vmovupd %0, %%ymm3; at_vector: nop; vmovupd %%ymm3, %0" : "+m"(lanes) : : "xmm3");
	printf("lanes %g %g %g %g\n", lanes[0], lanes[1], lanes[2], lanes[3]);
}

static void burn(long milliseconds)
{
	struct timespec used;
	int result;
	clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
	long end = used.tv_sec * 1000 + used.tv_nsec / 1000000 + milliseconds;
	while (used.tv_sec * 1000 + used.tv_nsec / 1000000 < end) {
		for (int round = 0; round < 200000; round++)
			scale(round, &result);
		clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
	}
}

static void *long_job(void *unused)
{
	burn(600);
	return unused;
}

static void short_job(void)
{
	burn(200);
}

static void nap(void)
{
	usleep(300000);
}

static void jobs(void)
{
	pthread_t thread;
	pthread_create(&thread, NULL, long_job, NULL);
	short_job();
	nap();
	pthread_join(thread, NULL);
}

static void calls(void)
{
	access("/no such\n\033[2Jfile", R_OK);
	syscall(SYS_kcmp, 1, 2, 3, 4, 5, 6);
	syscall(999);
	puts("a line that is longer than a trace shows");
}

int main(int, char **argv)
{
	setlinebuf(stdout);
#define CASE(name) if (!strcmp(argv[1], #name)) name()
	CASE(crowd);
	CASE(spin);
	CASE(signals);
	CASE(exits);
	CASE(vectors);
	CASE(jobs);
	CASE(calls);
}

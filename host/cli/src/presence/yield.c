/*
 * A sched_yield that makes an exit only while that seems to give the core to someone.
 *
 * MPICH yields after every poll, even one that made progress. On Linux that is cheap when nothing
 * else wants the core, but in a guest each yield is an exit, which takes as long as a hundred
 * messages. A yield is only a hint, so after one that came straight back the next few are skipped.
 */
#include <stdint.h>
#include <sys/syscall.h>
#include <x86intrin.h>

/* The longest time between real yields, as a multiple of one exit's cost. So at least about 3% of
 * a core goes to yielding. */
enum { LONGEST_PAUSE = 32 };

/* In TSC cycles. */
static __thread uint64_t exit_cost, pause, next_yield;

/* Makes a system call that has no arguments, and returns how long it took. */
static uint64_t timed(long number)
{
	uint64_t start = __rdtsc();
	__asm__ volatile("syscall" : "+a"(number) : : "rcx", "r11", "memory");
	return __rdtsc() - start;
}

static uint64_t least(uint64_t one, uint64_t other)
{
	return one < other ? one : other;
}

int sched_yield(void)
{
	if (__rdtsc() < next_yield) {
		_mm_pause();
		return 0;
	}
	if (!exit_cost)
		exit_cost = least(timed(SYS_getppid), least(timed(SYS_getppid), timed(SYS_getppid)));

	uint64_t cost = timed(SYS_sched_yield);
	exit_cost = least(exit_cost, cost);
	/* If another guest had run meanwhile, it would have needed an exit of its own to give the core
	 * back. So a yield that took less than two exits gave the core to nobody. */
	if (cost < 2 * exit_cost)
		pause = least(2 * pause + exit_cost / 8, LONGEST_PAUSE * exit_cost);
	else
		pause /= 4;
	next_yield = __rdtsc() + pause;
	return 0;
}

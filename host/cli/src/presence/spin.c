/*
 * POSIX spin locks whose waiters go to sleep.
 *
 * UCX polls the device under a spin lock. When a rank's threads share a core, the holder spends
 * nearly all its time in exits, and takes the lock again before any other thread gets to run, so
 * they starve. Waking a sleeper hands the core over at the moment when the lock is free.
 */
#include <errno.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <time.h>
#include <x86intrin.h>

/* As in glibc, where every value below FREE means held, so other processes can share a lock. */
enum { FREE = 1, HELD = 0, AWAITED = -1 };
/* A waiter spins for about as long as the exit would take with which it goes to sleep. */
enum { SPINS = 1000 };

static void futex(pthread_spinlock_t *lock, long operation, long value)
{
	/* The wait has a time limit, because a process that shares the lock but lacks this library
	 * wakes nobody when it unlocks. */
	static const struct timespec limit = { .tv_nsec = 10 * 1000 * 1000 };
	register const struct timespec *fourth __asm__("r10") = &limit;
	long number = SYS_futex;
	__asm__ volatile("syscall"
			 : "+a"(number)
			 : "D"(lock), "S"(operation), "d"(value), "r"(fourth)
			 : "rcx", "r11", "memory");
}

static int take(pthread_spinlock_t *lock)
{
	return __sync_bool_compare_and_swap(lock, FREE, HELD);
}

int pthread_spin_init(pthread_spinlock_t *lock, int shared)
{
	(void)shared;
	*lock = FREE;
	return 0;
}

int pthread_spin_trylock(pthread_spinlock_t *lock)
{
	return take(lock) ? 0 : EBUSY;
}

int pthread_spin_lock(pthread_spinlock_t *lock)
{
	for (int spins = 0; spins < SPINS; spins++) {
		if (*lock == FREE && take(lock))
			return 0;
		_mm_pause();
	}
	while (__atomic_exchange_n(lock, AWAITED, __ATOMIC_ACQUIRE) != FREE)
		futex(lock, FUTEX_WAIT, AWAITED);
	return 0;
}

int pthread_spin_unlock(pthread_spinlock_t *lock)
{
	if (__atomic_exchange_n(lock, FREE, __ATOMIC_RELEASE) < HELD)
		futex(lock, FUTEX_WAKE, 1);
	return 0;
}

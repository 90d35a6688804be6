static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static long total;
static __thread long own;

static void *count_up(void *amount)
{
	for (int round = 0; round < 1000; round++) {
		char *volatile block = malloc(100 + round);
		pthread_mutex_lock(&lock);
		total += (long)amount;
		pthread_mutex_unlock(&lock);
		own += (long)amount;
		free(block);
	}
	return (void *)own;
}

CASE(threads_share_memory_and_have_their_own)
{
	pthread_t threads[8];
	for (long index = 0; index < 8; index++)
		threads[index] = start(count_up, (void *)index);
	for (long index = 0; index < 8; index++)
		CHECK((long)join(threads[index]) == 1000 * index);
	CHECK(total == 28000 && own == 0);
}

CASE(threads_can_outnumber_vcpus_over_time)
{
	for (int round = 0; round < 300; round++)
		CHECK(join(start(stack_address, NULL)));
}

static void *spin(void *unused)
{
	for (;;)
		__asm__ volatile("pause");
	return unused;
}

static void *block(void *unused)
{
	for (;;)
		pause();
	return unused;
}

CASE(exit_stops_spinning_and_blocked_threads)
{
	sigset_t all;
	sigfillset(&all);
	CHECK(!pthread_sigmask(SIG_SETMASK, &all, NULL));
	start(spin, NULL);
	start(block, NULL);
	usleep(20000);
}

static void *outlive(void *first)
{
	join((pthread_t)first);
	announce("ok");
	return NULL;
}

CASE(the_first_thread_may_end_first)
{
	start(outlive, (void *)pthread_self());
	pthread_exit(NULL);
}

static void *take(void *mutex)
{
	return (void *)(long)pthread_mutex_lock(mutex);
}

CASE(threads_can_be_cancelled_and_abandon_mutexes)
{
	pthread_t thread = start(block, NULL);
	usleep(10000);
	CHECK(!pthread_cancel(thread) && join(thread) == PTHREAD_CANCELED);

	pthread_mutexattr_t kind;
	pthread_mutexattr_init(&kind);
	pthread_mutexattr_setrobust(&kind, PTHREAD_MUTEX_ROBUST);
	CHECK(!pthread_mutex_init(&lock, &kind) && !join(start(take, &lock)));
	CHECK(pthread_mutex_lock(&lock) == EOWNERDEAD);
}

CASE(affinity_and_usage_are_the_hosts)
{
	cpu_set_t set;
	struct rusage usage;
	int cpu = sched_getcpu();
	CPU_ZERO(&set);
	CPU_SET(cpu, &set);
	CHECK(!sched_setaffinity(0, sizeof set, &set) && !sched_yield() && sched_getcpu() == cpu);
	CHECK(!sched_getaffinity(0, sizeof set, &set) && CPU_COUNT(&set) == 1);
	CHECK(!getrusage(RUSAGE_SELF, &usage) && usage.ru_maxrss > 0);
}

CASE(there_is_no_fork)
{
	FAILS(fork(), ENOSYS);
	FAILS(vfork(), ENOSYS);
	CHECK(!popen("true", "r"));
}

static long nanoseconds(clockid_t clock, int by_system_call)
{
	struct timespec now;
	CHECK(!(by_system_call ? syscall(SYS_clock_gettime, clock, &now) : clock_gettime(clock, &now)));
	return now.tv_sec * 1000000000 + now.tv_nsec;
}

static void *watch_clock(void *latest)
{
	for (long end = nanoseconds(CLOCK_MONOTONIC, 0) + 200000000, now = 0; now < end;) {
		long seen = __atomic_load_n((long *)latest, __ATOMIC_SEQ_CST);
		CHECK((now = nanoseconds(CLOCK_MONOTONIC, 0)) >= seen);
		__atomic_store_n((long *)latest, now, __ATOMIC_SEQ_CST);
	}
	return NULL;
}

CASE(clocks_never_go_back_and_agree_with_the_kernel)
{
	static long latest;
	pthread_t other = start(watch_clock, &latest);
	watch_clock(&latest);
	join(other);
	clockid_t clocks[] = { CLOCK_REALTIME, CLOCK_MONOTONIC, CLOCK_MONOTONIC_RAW, CLOCK_BOOTTIME };
	for (int index = 0; index < 4; index++) {
		long before = nanoseconds(clocks[index], 1), now = nanoseconds(clocks[index], 0);
		CHECK(before - 1000000 < now && now < nanoseconds(clocks[index], 1) + 1000000);
	}
	struct timeval day;
	time_t before = time(NULL);
	CHECK(!gettimeofday(&day, NULL) && day.tv_usec < 1000000);
	CHECK(before <= day.tv_sec && day.tv_sec <= time(NULL) + 1);
}

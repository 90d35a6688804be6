static volatile int caught, sender, blocked_in_handler;

static int is_blocked(int signal)
{
	sigset_t mask;
	CHECK(!pthread_sigmask(SIG_BLOCK, NULL, &mask));
	return sigismember(&mask, signal);
}

static void note(int signal, siginfo_t *info, void *context)
{
	(void)context;
	sender = info->si_pid;
	blocked_in_handler = is_blocked(signal);
	caught++;
}

static void tick_every(long microseconds)
{
	struct itimerval timer = { { 0, microseconds }, { 0, microseconds } };
	CHECK(!setitimer(ITIMER_REAL, &timer, NULL));
}

CASE(masks_defer_signals)
{
	sigset_t set, none;
	sigemptyset(&none);
	set = none;
	sigaddset(&set, SIGUSR1);
	handle(SIGUSR1, note, 0);
	CHECK(!kill(getpid(), SIGUSR1) && caught == 1 && sender == getpid());
	CHECK(blocked_in_handler && !is_blocked(SIGUSR1));
	CHECK(!sigprocmask(SIG_BLOCK, &set, NULL) && !raise(SIGUSR1) && caught == 1);
	FAILS(sigsuspend(&none), EINTR);
	CHECK(caught == 2 && is_blocked(SIGUSR1) && !raise(SIGUSR1));
	FAILS(ppoll(NULL, 0, NULL, &none), EINTR);
	CHECK(caught == 3 && !raise(SIGUSR1));
	FAILS(pselect(0, NULL, NULL, NULL, NULL, &none), EINTR);
	CHECK(caught == 4 && !raise(SIGUSR1) && sigwaitinfo(&set, NULL) == SIGUSR1);

	handle(SIGUSR1, note, SA_NODEFER | SA_RESETHAND);
	CHECK(!raise(SIGUSR1) && !sigprocmask(SIG_UNBLOCK, &set, NULL));
	CHECK(caught == 5 && !blocked_in_handler && signal(SIGUSR1, SIG_IGN) == SIG_DFL);
	CHECK(!raise(SIGUSR1) && !raise(SIGWINCH) && caught == 5);
}

/* Crash reporters pass a fault on like this. */
CASE(a_fault_can_be_queued_again)
{
	siginfo_t info = { .si_signo = SIGSEGV, .si_code = SEGV_MAPERR, .si_pid = 77 };
	handle(SIGSEGV, note, 0);
	CHECK(!syscall(SYS_rt_tgsigqueueinfo, getpid(), gettid(), SIGSEGV, &info) && caught == 1);
	CHECK(!syscall(SYS_rt_sigqueueinfo, getpid(), SIGSEGV, &info) && caught == 2 && sender == 77);
}

static void do_nothing(int signal, siginfo_t *info, void *context)
{
	(void)signal, (void)info, (void)context;
}

/* Unlike a fault, a trap does not happen again if the runner drops it. */
CASE(no_trap_is_lost_to_a_signal)
{
	handle(SIGTRAP, note, 0);
	handle(SIGALRM, do_nothing, 0);
	for (int round = 1; round <= 2000; round++) {
		struct itimerval once = { { 0, 0 }, { 0, 1 + round % 200 } };
		CHECK(!setitimer(ITIMER_REAL, &once, NULL));
		/* A breakpoint, and then two instructions with the trap flag set. */
		__asm__ volatile("int3; sub $128, %%rsp; pushf; pushf; orl $0x100, (%%rsp); popf\n"
				 "nop; popf; add $128, %%rsp"
				 :
				 :
				 : "cc", "memory");
		CHECK(caught == 3 * round);
	}
}

static int wake_pipe[2];

static void wake_at_third(int signal, siginfo_t *info, void *context)
{
	note(signal, info, context);
	if (caught == 3)
		CHECK(write(wake_pipe[1], "x", 1) == 1);
}

CASE(calls_restart_only_with_sa_restart)
{
	char byte;
	CHECK(!pipe(wake_pipe));
	handle(SIGALRM, wake_at_third, SA_RESTART);
	tick_every(20000);
	CHECK(read(wake_pipe[0], &byte, 1) == 1 && caught >= 3);
	FAILS(poll(NULL, 0, -1), EINTR);
	handle(SIGALRM, note, 0);
	FAILS(read(wake_pipe[0], &byte, 1), EINTR);
	tick_every(0);
}

static void clobber(int signal, siginfo_t *info, void *context)
{
	(void)signal, (void)info, (void)context;
	__asm__ volatile("xor %%ecx, %%ecx; xor %%r11d, %%r11d" ::: "rcx", "r11");
	__asm__ volatile("xorps %%xmm5, %%xmm5" ::: "xmm5");
	if (__builtin_cpu_supports("avx"))
		__asm__ volatile("vzeroall");
	if (__builtin_cpu_supports("avx512f"))
		__asm__ volatile("vpxord %zmm20, %zmm20, %zmm20");
	caught++;
}

/* Spins with a pattern in a vector register, and in the two registers that `syscall` destroys. */
#define SPIN_WITH(move, vector, bytes) do { \
	char before[64], after[64]; \
	long kept; \
	memset(before, 0x5a, sizeof before); \
	caught = 0; \
	__asm__ volatile(move " %2, %%" vector "; mov $3, %%ecx; mov $4, %%r11d;" \
			 "1: cmpl $3, %3; jl 1b;" move " %%" vector ", %0; lea (%%rcx, %%r11), %1" \
			 : "=m"(after), "=r"(kept) : "m"(before), "m"(caught) : "rcx", "r11", "xmm5"); \
	CHECK(!memcmp(before, after, bytes) && kept == 7); \
} while (0)

CASE(a_spinning_thread_takes_signals_and_keeps_its_registers)
{
	handle(SIGALRM, clobber, 0);
	tick_every(10000);
	SPIN_WITH("movups", "xmm5", 16);
	if (__builtin_cpu_supports("avx"))
		SPIN_WITH("vmovups", "ymm5", 32);
	if (__builtin_cpu_supports("avx512f"))
		SPIN_WITH("vmovups", "zmm20", 64);
	tick_every(0);
}

static void *pester(void *target)
{
	for (int sent = 0; sent < 500; sent++) {
		CHECK(!pthread_kill((pthread_t)target, SIGRTMIN));
		while (sent % 4 == 0 && caught <= sent)
			sched_yield();
	}
	return NULL;
}

CASE(no_signal_is_lost_among_system_calls)
{
	pid_t id = getpid();
	handle(SIGRTMIN, note, 0);
	pthread_t other = start(pester, (void *)pthread_self());
	while (caught < 500)
		CHECK(getpid() == id && !sched_yield());
	join(other);
	CHECK(caught == 500);
}

CASE(non_canonical_handler)
{
	handle(SIGUSR1, (void *)(1ul << 62), 0);
	raise(SIGUSR1);
}

static void return_to_nowhere(int signal, siginfo_t *info, void *context)
{
	greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
	(void)signal, (void)info;
	registers[REG_RIP] = registers[REG_RCX] = 1ul << 62;
}

CASE(non_canonical_return)
{
	handle(SIGUSR1, return_to_nowhere, 0);
	raise(SIGUSR1);
}

CASE(abort) { abort(); }

CASE(broken_pipe)
{
	CHECK(!pipe(wake_pipe) && !close(wake_pipe[0]));
	FAILS(write(wake_pipe[1], "x", 1), EPIPE);
}

CASE(spin_until_killed)
{
	start(block, NULL);
	announce("ready");
	spin(NULL);
}

CASE(inherits_ignores_and_mask)
{
	CHECK(signal(SIGHUP, SIG_DFL) == SIG_IGN && signal(SIGPIPE, SIG_DFL) == SIG_IGN);
	CHECK(is_blocked(SIGUSR2) && !is_blocked(SIGUSR1));
}

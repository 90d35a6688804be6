/* Cases that replace the program. The new one is this program again, with another case. */

static void exec_case(const char *name)
{
	char address[32];
	sprintf(address, "%lu", (uintptr_t)mailbox);
	execl("/proc/self/exe", "renamed", name, address, NULL);
	CHECK(!"exec");
}

static void *exec_from_thread(void *unused)
{
	sigset_t mask;
	sigemptyset(&mask), sigaddset(&mask, SIGUSR2);
	CHECK(!pthread_sigmask(SIG_BLOCK, &mask, NULL) && !raise(SIGUSR2));
	CHECK(!setpriority(PRIO_PROCESS, 0, 19));
	/* The runner stops the other threads by a signal, which must work without its details. */
	set_soft_limit(RLIMIT_SIGPENDING, 0);
	exec_case("after_exec");
	return unused;
}

static void *spin_forever(void *unused)
{
	for (volatile int spinning = 1; spinning;)
		;
	return unused;
}

CASE(exec_keeps_and_drops_what_linux_does)
{
	sigset_t mask;
	timer_t timer;
	sigemptyset(&mask), sigaddset(&mask, SIGCHLD), sigaddset(&mask, SIGTERM);
	handle(SIGCHLD, note, 0);
	CHECK(!sigprocmask(SIG_BLOCK, &mask, NULL) && !kill(getpid(), SIGCHLD) && !raise(SIGTERM));
	CHECK(dup2(0, 40) == 40 && dup3(0, 41, O_CLOEXEC) == 41);
	handle(SIGUSR1, note, 0);
	signal(SIGHUP, SIG_IGN);
	CHECK(!timer_create(CLOCK_MONOTONIC, NULL, &timer) && !alarm(1000));
	set_soft_limit(RLIMIT_NOFILE, 77);
	*fixed_page(RW, MAP_PRIVATE | MAP_ANONYMOUS, -1) = 1;
	__builtin_ia32_ldmxcsr(0x7f80);
	start(spin_forever, NULL);
	join(start(exec_from_thread, NULL));
}

CASE(after_exec)
{
	struct rlimit limit;
	sigset_t pending;
	char name[8] = "";
	CHECK(gettid() == getpid() && __builtin_ia32_stmxcsr() == 0x1f80);
	CHECK(!sigpending(&pending) && sigismember(&pending, SIGCHLD) && !sigismember(&pending, SIGTERM));
	CHECK(sigismember(&pending, SIGUSR2) && is_blocked(SIGUSR2) && getpriority(PRIO_PROCESS, 0) == 19);
	CHECK(signal(SIGUSR1, SIG_DFL) == SIG_DFL && signal(SIGHUP, SIG_DFL) == SIG_IGN);
	CHECK(fcntl(40, F_GETFD) == 0 && fcntl(41, F_GETFD) == -1);
	CHECK(syscall(SYS_timer_delete, 0) == -1 && alarm(0) > 0);
	CHECK(!getrlimit(RLIMIT_NOFILE, &limit) && limit.rlim_cur == 77);
	CHECK(!is_mapped((void *)0x60000000));
	CHECK(read(open("/proc/self/cmdline", O_RDONLY), name, 8) == 8 && !strcmp(name, "renamed"));
}

static int executable_file(const char *content)
{
	int fd = file_of(0);
	CHECK(dprintf(fd, "%s", content) >= 0);
	return fd;
}

CASE(a_failed_exec_says_why_and_changes_nothing)
{
	char *none[] = { "none", NULL }, *huge[] = { memset(map(MIB, 0), 'x', MIB - 1), NULL };
	FAILS(execv("/no/such/program", none), ENOENT);
	FAILS(execv("/", none), EACCES);
	FAILS(execv("/etc/passwd", none), EACCES);
	FAILS(execv("/etc/passwd/below", none), ENOTDIR);
	FAILS(execv("/bin/sh", huge), E2BIG);
	FAILS(syscall(SYS_execve, "/bin/sh", 8, NULL), EFAULT);
	FAILS(fexecve(executable_file("#!/no/such/interpreter\n"), none, environ), ENOENT);
	FAILS(fexecve(executable_file("echo no first line\n"), none, environ), ENOEXEC);
}

CASE(exec_restarts_devices)
{
	CHECK(!pin(0, memset(map(PAGE, 0), 1, PAGE), PAGE, 1) && ask(ADD, 5) == 5);
	exec_case("after_restart");
}

CASE(after_restart)
{
	CHECK(ask(ADD, 1) == 1 && ask(UNPIN, 0) == 1);
}

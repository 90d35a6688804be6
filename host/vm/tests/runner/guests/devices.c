/* The ports of the device in launcher.rs. Arguments and results go through the mailbox. */
enum { ADD = 0x510, PIN, UNPIN, SUM_PINNED, SIGNAL_FD, EXITS, DOORBELLS, DOORBELL };

static void out(uint16_t port, uint32_t value)
{
	__asm__ volatile("outl %0, %1" :: "a"(value), "d"(port) : "memory");
}

static uint64_t ask(uint16_t port, uint32_t value)
{
	out(port, value);
	return mailbox[0];
}

static int pin(int slot, const void *address, size_t len, int writable)
{
	mailbox[1] = (uintptr_t)address, mailbox[2] = len, mailbox[3] = writable;
	return ask(PIN, slot);
}

static void *add_many(void *unused)
{
	for (int round = 0; round < 500; round++)
		out(ADD, 2);
	return unused;
}

CASE(port_writes_reach_the_device_from_all_threads)
{
	handle(SIGALRM, note, 0);
	tick_every(10000);
	pthread_t other = start(add_many, NULL);
	add_many(NULL);
	join(other);
	tick_every(0);
	CHECK(ask(ADD, 1) == 2001);
}

CASE(doorbells_reach_the_eventfd)
{
	out(DOORBELL, 0);
	out(DOORBELL, 99);
	CHECK(ask(DOORBELLS, 0) == 2);
}

CASE(reserved_memory_stays_the_devices)
{
	CHECK((uintptr_t)mailbox >> 32 == 0 && mailbox[5] == 0);
	FAILS(munmap((void *)mailbox, PAGE), EINVAL);
	FAILS(mprotect((void *)mailbox, PAGE, PROT_NONE), EACCES);
	FAILS(mmap((void *)mailbox, PAGE, RW, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0), ENOMEM);
}

CASE(pinned_pages_outlive_their_mapping)
{
	int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
	char *pages = map(3 * PAGE, 0);
	memset(pages, 1, 3 * PAGE);
	CHECK(!pin(0, pages + 10, PAGE, 1) && !pin(1, pages + PAGE + 1, 5, 0));
	CHECK(!madvise(pages, 3 * PAGE, MADV_DONTNEED) && pages[0] && !pages[2 * PAGE]);
	CHECK(!munmap(pages, 3 * PAGE) && ask(SUM_PINNED, 0) == PAGE);
	FAILS(mmap(pages, PAGE, RW, flags, -1, 0), EEXIST);
	out(UNPIN, 0);
	CHECK(mmap(pages, PAGE, RW, flags, -1, 0) == pages && !pages[0]);
	FAILS(mmap(pages + PAGE, PAGE, RW, flags, -1, 0), EEXIST);
	CHECK(ask(SUM_PINNED, 1) == 5);
	out(UNPIN, 1);
	CHECK(mmap(pages + PAGE, PAGE, RW, flags, -1, 0) == pages + PAGE && !pages[PAGE + 1]);
}

CASE(pins_check_rights_and_follow_shared_files)
{
	char *pages = map(4 * PAGE, 0);
	int fd = file_of(2 * PAGE);
	CHECK(mmap(pages + PAGE, 2 * PAGE, RW, MAP_SHARED | MAP_FIXED, fd, PAGE) == pages + PAGE);
	CHECK(!close(fd));
	memset(pages, 1, PAGE);
	memset(pages + PAGE, 2, PAGE);
	CHECK(pin(0, pages + 2 * PAGE, 1, 0) == EFAULT && !pin(0, pages + PAGE - 3, 13, 1));
	CHECK(!munmap(pages + PAGE, 2 * PAGE) && ask(SUM_PINNED, 0) == 3 + 2 * 10);
	CHECK(pin(1, pages, PAGE + 1, 0) == EFAULT && pin(1, pages, -1, 0) == EFAULT);
	CHECK(pin(1, "constant", 1, 1) == EFAULT && !pin(1, "constant", 1, 0));
}

CASE(the_runners_descriptors_are_out_of_reach)
{
	eventfd_t value;
	CHECK(!syscall(SYS_close_range, 3, ~0u, 0));
	for (int fd = 3; fd < 64; fd++) {
		char path[32];
		sprintf(path, "/proc/self/fd/%d", fd);
		FAILS(access(path, F_OK), ENOENT);
		FAILS(close(fd), EBADF);
		CHECK(dup2(0, fd) == fd && !close(fd));
	}
	case_doorbells_reach_the_eventfd();
	CHECK(ask(SIGNAL_FD, 3) == EBADF && eventfd(0, 0) == 3);
	CHECK(!ask(SIGNAL_FD, 3) && !eventfd_read(3, &value) && value == 1);
}

CASE(a_substituted_library_loads)
{
	void *library = dlopen("libanswer.so.1", RTLD_NOW);
	CHECK(library && ((int (*)(void))dlsym(library, "answer"))() == 42);
	CHECK(dlopen("/no/such/folder/libanswer.so.1", RTLD_NOW) == library);
	FAILS(open("/no/such/folder/libanswer.so.1", O_RDWR), ENOENT);
}

CASE(only_system_calls_count_as_exits)
{
	uint64_t before = ask(EXITS, 0);
	CHECK(getppid() >= 0 && ask(EXITS, 0) == before + 1);
}

CASE(clocks_need_no_exits)
{
	uint64_t before = ask(EXITS, 0);
	for (int round = 0; round < 100000; round++)
		CHECK(nanoseconds(CLOCK_MONOTONIC, 0) && time(NULL));
	CHECK(ask(EXITS, 0) - before < 1000);
}

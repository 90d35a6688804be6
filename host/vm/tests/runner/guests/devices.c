/* The ports of the device in launcher.rs. Arguments and results go through the mailbox. */
enum {
	ADD = 0x510, PIN, UNPIN, SUM_PINNED, SIGNAL_FD, EXITS, PEEK, SHARE, LEND, TAKE_BACK, CHANGES,
	DOORBELLS, DOORBELL
};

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
	char *pages = map(3 * PAGE, 0);
	memset(pages, 1, 3 * PAGE);
	CHECK(!pin(0, pages + 10, PAGE, 1) && !pin(1, pages + PAGE + 1, 5, 0));
	CHECK(!munmap(pages, 3 * PAGE) && ask(SUM_PINNED, 0) == PAGE);
	CHECK(mmap(pages, 3 * PAGE, RW, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) == pages);
	CHECK(!pages[10] && !pages[PAGE + 1] && !pin(2, memset(pages, 2, 3 * PAGE), 3 * PAGE, 1));
	out(UNPIN, 0);
	CHECK(ask(SUM_PINNED, 1) == 5 && ask(SUM_PINNED, 2) == 6 * PAGE);
}

/* Each way to get new pages at the same addresses. */
static void renew(int way, char *pages, size_t len)
{
	int flags = MAP_PRIVATE | MAP_ANONYMOUS;
	if (way == 0)
		CHECK(!madvise(pages, len, MADV_DONTNEED));
	if (way == 1)
		CHECK(mmap(pages, len, RW, flags | MAP_FIXED, -1, 0) == pages);
	if (way == 2)
		CHECK(!brk(pages) && sbrk(len) == pages);
	if (way == 3)
		CHECK(!munmap(pages, len) &&
		      mmap(pages, len, RW, flags | MAP_FIXED_NOREPLACE, -1, 0) == pages);
	if (way == 4)
		CHECK(mmap(pages, len, RW, MAP_PRIVATE | MAP_FIXED, file_of(len), 0) == pages);
}

CASE(new_pages_can_take_the_address_of_pinned_ones)
{
	enum { WAYS = 5, LEN = 3 * PAGE };
	sbrk(-(uintptr_t)sbrk(0) % PAGE);
	char *pages = sbrk(LEN);
	for (int way = 0; way < WAYS; way++) {
		/* The middle page, then all three, so that pins also span pages of different ages. */
		memset(pages, way + 1, LEN);
		CHECK(way % 2 ? !pin(way, pages, LEN, 1) : !pin(way, pages + PAGE, PAGE, 1));
		renew(way, pages, LEN);
		CHECK(!pages[0] && !memcmp(pages, pages + 1, LEN - 1));
		CHECK(!access(strcpy(pages + PAGE, "/"), F_OK));
	}
	for (int way = 0; way < WAYS; way++) {
		CHECK(ask(SUM_PINNED, way) == (way + 1u) * (way % 2 ? LEN : PAGE));
		out(UNPIN, way);
	}
	CHECK(pages[PAGE] == '/');
	renew(1, pages, LEN);
	CHECK(!pages[0] && !memcmp(pages, pages + 1, LEN - 1));
}

/* The kilobytes that the runner's memfd of frames takes up. */
static long frames_in_use(void)
{
	struct stat status;
	char path[64], target[64];
	for (int fd = 0; fd < 64; fd++) {
		/* By this route the numbers are the runner's. */
		sprintf(path, "/proc/self/task/%d/fd/%d", getpid(), fd);
		if (readlink(path, target, sizeof target) > 19 && !memcmp(target, "/memfd:verbring-ram", 19))
			return CHECK(!stat(path, &status)), status.st_blocks / 2;
	}
	return -1;
}

CASE(frames_are_freed_with_their_last_holder)
{
	char *pages = mmap((void *)0x60000000, MIB, RW, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	/* The mailbox lies in a frame too. */
	ask(EXITS, 0);
	long before = frames_in_use();
	for (int round = 0; round < 4; round++) {
		CHECK(!pin(round, pages, MIB, 1));
		renew(round % 2, pages, MIB);
	}
	CHECK(frames_in_use() == before + 4 * 1024 && !pin(4, pages, MIB, 1));
	for (int round = 0; round < 5; round++)
		out(UNPIN, round);
	CHECK(frames_in_use() == before + 1024 && !munmap(pages, MIB) && frames_in_use() == before);
}

CASE(devices_see_read_only_files)
{
	int fd = file_of(2 * PAGE);
	CHECK(pwrite(fd, "\3\4", 2, PAGE - 1) == 2);
	char *pages = mmap(NULL, 2 * PAGE, PROT_READ, MAP_PRIVATE, fd, 0);
	mailbox[1] = (uintptr_t)pages + PAGE;
	CHECK(ask(PEEK, 0) == 4 && !pin(0, pages, PAGE, 0) && pages[PAGE - 1] == 3);
	CHECK(mmap(pages, 2 * PAGE, PROT_READ, MAP_PRIVATE | MAP_FIXED, fd, PAGE) == pages);
	mailbox[1] = (uintptr_t)pages;
	CHECK(ask(PEEK, 0) == 4 && *pages == 4 && ask(SUM_PINNED, 0) == 3);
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

CASE(pins_show_a_shared_mapping_as_asked_or_fail)
{
	char *zeros = mmap(NULL, PAGE, RW, MAP_SHARED, open("/dev/zero", O_RDWR), 0);
	*zeros = 5;
	CHECK(!pin(0, zeros, PAGE, 1) && ask(SUM_PINNED, 0) == 5);

	int fd = memfd_create("case", MFD_ALLOW_SEALING);
	CHECK(!ftruncate(fd, PAGE));
	char *sealed = mmap(NULL, PAGE, RW, MAP_SHARED, fd, 0);
	CHECK(!fcntl(fd, F_ADD_SEALS, F_SEAL_FUTURE_WRITE));
	*sealed = 6;
	CHECK(pin(1, sealed, PAGE, 1) == EFAULT && !pin(1, sealed, PAGE, 0) && ask(SUM_PINNED, 1) == 6);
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

CASE(placeholders_fill_in_for_what_the_host_lacks)
{
	struct stat status;
	DIR *folder = opendir("/no/such/folder/");
	CHECK(folder && !readdir(folder));
	CHECK(!stat("/no/such/folder", &status) && S_ISDIR(status.st_mode));
	CHECK(!stat("/no/such/device", &status) && S_ISCHR(status.st_mode));
	CHECK(!access("/no/such/device", R_OK | W_OK));
	CHECK(!stat("/proc", &status) && S_ISDIR(status.st_mode));
	FAILS(access("/no/such/folder/file", F_OK), ENOENT);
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

/* What other threads and processes see while a first pin moves pages to frames. */

static char *volatile busy_page;
static volatile int stop_working;

static void *count_in_page(void *unused)
{
	long own_count = 0;
	for (volatile long *count = (long *)busy_page; !stop_working; own_count++)
		CHECK((*count)++ == own_count);
	return unused;
}

static void *read_into_page(void *fd)
{
	for (char round = 1; !stop_working; round++) {
		CHECK(pwrite((long)fd, &round, 1, 0) == 1 && pread((long)fd, busy_page + 64, 1, 0) == 1);
		CHECK(busy_page[64] == round);
	}
	return NULL;
}

CASE(a_pin_loses_no_write_of_another_thread)
{
	long fd = file_of(1);
	for (int round = 0; round < 20; round++) {
		/* The rest makes the move last longer. */
		busy_page = memset(map(MIB, 0), 1, MIB);
		*(long *)busy_page = stop_working = 0;
		pthread_t counter = start(count_in_page, NULL), reader = start(read_into_page, (void *)fd);
		while (*(volatile long *)busy_page == 0 || busy_page[64] < 2)
			sched_yield();
		CHECK(!pin(0, busy_page, MIB, 1));
		stop_working = 1;
		join(counter), join(reader);
		CHECK(!munmap(busy_page, MIB));
	}
}

static int sockets[2];

static void *receive_some(void *buffer)
{
	return (void *)read(sockets[0], buffer, 8);
}

static void *receive_all(void *buffer)
{
	return (void *)recv(sockets[0], buffer, 8, MSG_WAITALL);
}

static void *receive_all_scattered(void *buffer)
{
	struct iovec parts[] = { { buffer, 3 }, { (char *)buffer + 3, 5 } };
	return (void *)recvmsg(sockets[0], &(struct msghdr){ .msg_iov = parts, .msg_iovlen = 2 }, MSG_WAITALL);
}

CASE(a_pin_neither_fails_nor_shortens_a_blocked_call)
{
	void *(*receivers[])(void *) = { receive_some, receive_all, receive_all_scattered };
	CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, sockets));
	for (int kind = 0; kind < 3; kind++) {
		char *page = map(MIB, 0) + MIB / 2;
		int early = kind ? 4 : 0;
		CHECK(write(sockets[1], "\1\1\1\1", early) == early);
		pthread_t receiver = start(receivers[kind], page);
		usleep(20000);
		CHECK(!pin(0, page, PAGE, 1) && write(sockets[1], "\1\1\1\1\1\1\1\1", 8 - early) == 8 - early);
		CHECK((long)join(receiver) == 8 && ask(SUM_PINNED, 0) == 8);
	}
}

static void *wait_on_word(void *word)
{
	while (!*(volatile int *)word)
		syscall(SYS_futex, word, FUTEX_WAIT, 0, NULL);
	return NULL;
}

CASE(a_pin_loses_no_futex_waiter)
{
	int *word = (int *)map(PAGE, 0);
	pthread_t waiter = start(wait_on_word, word);
	usleep(20000);
	CHECK(!pin(0, word, PAGE, 1));
	*word = 1;
	syscall(SYS_futex, word, FUTEX_WAKE, 1);
	join(waiter);
}

enum { OFFERED = 32 * MIB, WRITE_STEP = 16 * PAGE };

/* Pins its memory while `write_to_a_peer` fills it. */
CASE(pin_under_a_peers_writes)
{
	volatile char *pages = memset(map(OFFERED, 0), 1, OFFERED);
	prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
	CHECK(dprintf(1, "memory %d %lu\n", getpid(), (uintptr_t)pages) > 0);
	while (*pages != 2)
		sched_yield();
	CHECK(!pin(0, (char *)pages, OFFERED, 1) && getchar() != EOF);
	for (long offset = 0; offset < OFFERED; offset += WRITE_STEP)
		CHECK(pages[offset] == 2);
}

CASE(write_to_a_peer)
{
	int process;
	uintptr_t address;
	CHECK(sscanf(getenv("OFFER"), "%d %lu", &process, &address) == 2);
	for (long offset = 0; offset < OFFERED; offset += WRITE_STEP) {
		struct iovec local = { "\2", 1 }, remote = { (void *)(address + offset), 1 };
		CHECK(process_vm_writev(process, &local, 1, &remote, 1, 0) == 1);
	}
}

CASE(pinned_pages_move_and_grow_with_their_mapping)
{
	enum { LEN = 64 * PAGE };
	for (int last_is_pinned = 0; last_is_pinned < 2; last_is_pinned++) {
		char *pages = memset(map(LEN, 0), 1, LEN), *target = map(3 * LEN, 0);
		CHECK(!pin(0, pages + LEN / 2, PAGE, 1) && (!last_is_pinned || !pin(1, pages + LEN - 1, 1, 1)));
		CHECK(mremap(pages, LEN, 2 * LEN, MREMAP_MAYMOVE | MREMAP_FIXED, target) == target);
		CHECK(!munmap(target + 2 * LEN, LEN) && mremap(target, 2 * LEN, 3 * LEN, 0) == target);
		CHECK(!memchr(target, 0, LEN) && !memchr(target + LEN, 1, 2 * LEN));
		target[LEN / 2] = 3;
		CHECK(ask(SUM_PINNED, 0) == PAGE + 2);
	}
}

CASE(a_ring_is_one_piece_wherever_its_frames_lie)
{
	char *pages = map(2 * PAGE, 0);
	CHECK(!pin(0, pages, 2 * PAGE, 1) && !madvise(pages + PAGE, PAGE, MADV_DONTNEED));
	mailbox[1] = (uintptr_t)pages + 8, mailbox[2] = 2 * PAGE - 8;
	CHECK(!ask(SHARE, 1));
	pages[7] = pages[8] = pages[2 * PAGE - 1] = 5;
	CHECK(ask(SUM_PINNED, 1) == 10);
	mailbox[1] = (uintptr_t)mmap(NULL, 2 * PAGE, RW, MAP_SHARED, file_of(2 * PAGE), 0);
	CHECK(ask(SHARE, 1) == EFAULT);
}

CASE(a_device_lends_a_file_and_takes_it_back)
{
	char byte, *pages = map(2 * PAGE, 0);
	int fd = file_of(PAGE);
	mailbox[1] = (uintptr_t)pages, mailbox[2] = PAGE;
	CHECK(!ask(LEND, fd) && ask(LEND, fd) == EFAULT);
	pages[0] = pages[PAGE] = 7;
	mailbox[2] = 2 * PAGE;
	CHECK(!ask(TAKE_BACK, fd) && !pages[0] && pages[PAGE] == 7);
	CHECK(pread(fd, &byte, 1, 0) == 1 && byte == 7);
}

CASE(a_device_hears_of_each_change_to_pinned_pages)
{
	for (int way = 0; way < 6; way++) {
		char *page = map(PAGE, 0), *other = map(PAGE, 0);
		int move = MREMAP_MAYMOVE | MREMAP_FIXED;
		CHECK(!pin(0, page, PAGE, 1));
		mailbox[1] = (uintptr_t)page;
		ask(CHANGES, 0);
		CHECK(way != 0 || !munmap(page, PAGE));
		CHECK(way != 1 || !mprotect(page, PAGE, PROT_READ));
		CHECK(way != 2 || !madvise(page, PAGE, MADV_DONTNEED));
		CHECK(way != 3 || mmap(page, PAGE, RW, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == page);
		CHECK(way != 4 || mremap(page, PAGE, PAGE, move, other) == other);
		CHECK(way != 5 || mremap(other, PAGE, PAGE, move, page) == page);
		CHECK(ask(CHANGES, 0) == 1);
	}
}

CASE(a_pin_keeps_the_lock_of_each_page)
{
	char *pages = map(2 * PAGE, 0);
	CHECK(!mlock(pages, PAGE) && !pin(0, pages, 2 * PAGE, 1));
	FAILS(madvise(pages, PAGE, MADV_DONTNEED), EINVAL);
	CHECK(!madvise(pages + PAGE, PAGE, MADV_DONTNEED));
	FAILS(syscall(SYS_mbind, pages, PAGE, 0, NULL, 0, 0), ENOSYS);
}

CASE(scattered_pins_come_to_share_mappings)
{
	enum { PINS = 4000, STRIDE = 32 * PAGE };
	char *pages = map((long)PINS * STRIDE, MAP_NORESERVE);
	for (long index = 0; index < PINS; index++)
		CHECK(!pin(0, pages + index * STRIDE, 64, 1));
	CHECK(host_mappings() < PINS);
}

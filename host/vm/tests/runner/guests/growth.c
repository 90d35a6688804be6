/* Mappings that grow, what they cost, and the limits on them. */

static long status_field(const char *name)
{
	char line[256];
	long value = -1;
	FILE *status = fopen("/proc/self/status", "r");
	while (fgets(line, sizeof line, status))
		if (!strncmp(line, name, strlen(name)))
			value = atol(line + strlen(name));
	CHECK(value >= 0 && !fclose(status));
	return value;
}

/* The host's mappings. For a guest these include the runner's, unlike those in `maps`. */
static int host_mappings(void)
{
	char line[512];
	int count = 0;
	FILE *smaps = fopen("/proc/self/smaps", "r");
	while (fgets(line, sizeof line, smaps))
		count += !strncmp(line, "Size:", 5);
	fclose(smaps);
	return count;
}

static int uses_huge_pages_always(void)
{
	char modes[64] = "";
	int fd = open("/sys/kernel/mm/transparent_hugepage/enabled", O_RDONLY);
	return read(fd, modes, sizeof modes - 1) > 0 && strstr(modes, "[always]");
}

static void set_soft_limit(int resource, rlim_t value)
{
	struct rlimit limit;
	CHECK(!getrlimit(resource, &limit));
	limit.rlim_cur = value;
	CHECK(!setrlimit(resource, &limit) && !getrlimit(resource, &limit) && limit.rlim_cur == value);
}

CASE(blocks_that_grow_in_turn_stay_one_mapping_each)
{
	enum { BLOCKS = 4, STEPS = 400, STEP = 4 * PAGE, FIRST = 65 * MIB };
	char *blocks[BLOCKS] = { 0 };
	int before = host_mappings();
	for (long step = 0; step < STEPS; step++) {
		for (int index = 0; index < BLOCKS; index++) {
			CHECK((blocks[index] = realloc(blocks[index], FIRST + (step + 1) * STEP)));
			blocks[index][FIRST + step * STEP] = step % 100 + index + 1;
		}
	}
	for (long step = 0; step < STEPS; step++)
		for (int index = 0; index < BLOCKS; index++)
			CHECK(blocks[index][FIRST + step * STEP] == step % 100 + index + 1);
	CHECK(host_mappings() <= before + 2 * BLOCKS);
}

/* A step that dealt with the whole block would make the growth quadratic. */
CASE(growth_by_pages_neither_backs_nor_often_moves_a_block)
{
	enum { STEPS = 1024 };
	unsigned char resident[STEPS];
	char *block = map(PAGE, 0);
	int moves = 0, backed = 0;
	for (long pages = 1; pages < STEPS; pages++) {
		char *grown = mremap(block, pages * PAGE, (pages + 1) * PAGE, MREMAP_MAYMOVE);
		CHECK(grown != MAP_FAILED);
		moves += grown != block;
		block = grown;
	}
	CHECK(!mincore(block, STEPS * PAGE, resident));
	for (int page = 0; page < STEPS; page++)
		backed += resident[page] & 1;
	CHECK(!backed && (!mailbox || moves < 20));
}

CASE(every_kind_of_mapping_grows)
{
	int fd = file_of(3 * PAGE), zero = open("/dev/zero", O_RDWR);
	CHECK(pwrite(fd, "f", 1, 2 * PAGE) == 1);
	struct { int flags, fd; char third_page; } kinds[] = {
		{ MAP_PRIVATE | MAP_ANONYMOUS, -1, 0 },
		{ MAP_PRIVATE, zero, 0 },
		{ MAP_PRIVATE, fd, 'f' },
		{ MAP_SHARED, fd, 'f' },
		{ MAP_SHARED | MAP_ANONYMOUS, -1, 0 },
	};
	for (int kind = 0; kind < 5; kind++) {
		/* Shared anonymous memory keeps the size that it was made with. */
		char *pages = mmap(NULL, 3 * PAGE, RW, kinds[kind].flags, kinds[kind].fd, 0);
		*pages = 'a' + kind;
		CHECK(!munmap(pages + PAGE, 2 * PAGE) && mremap(pages, PAGE, 2 * PAGE, 0) == pages);
		pages = mremap(pages, 2 * PAGE, 3 * PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, map(3 * PAGE, 0));
		CHECK(pages != MAP_FAILED && *pages == 'a' + kind && pages[2 * PAGE] == kinds[kind].third_page);
	}
	char *shared = mmap(NULL, PAGE, RW, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	char *twin = mremap(shared, 0, PAGE, MREMAP_MAYMOVE);
	FAILS(mremap(shared, 0, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, twin + 1), EINVAL);
	*shared = 9;
	CHECK(twin != MAP_FAILED && twin != shared && *twin == 9);
	CHECK(mremap(shared, 0, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, shared) == MAP_FAILED);
}

CASE(untouched_memory_costs_little)
{
	long before = status_field("VmRSS:");
	for (int block = 0; block < 30; block++)
		CHECK(launder(malloc(60 * MIB)));
	for (int block = 0; block < 200; block++)
		CHECK(launder(malloc(MIB)));
	volatile char *zeros = calloc(128, MIB);
	for (long offset = 0; offset < 128 * MIB; offset += 64 * PAGE)
		CHECK(!zeros[offset]);
	CHECK(mmap(NULL, 256 * MIB, RW, MAP_PRIVATE, file_of(256 * MIB), 0) != MAP_FAILED);
	/* A host that always uses huge pages backs one for each block's header, even natively. */
	CHECK(status_field("VmRSS:") - before < (uses_huge_pages_always() ? 512 : 16) << 10);
}

static void *wait_for_byte(void *fd)
{
	char byte;
	return (void *)read((long)fd, &byte, 1);
}

CASE(threads_can_have_large_stacks)
{
	enum { THREADS = 16 };
	pthread_t threads[THREADS];
	pthread_attr_t attributes;
	int ends[2];
	CHECK(!pipe(ends) && !pthread_attr_init(&attributes));
	CHECK(!pthread_attr_setstacksize(&attributes, 512 * MIB));
	for (int index = 0; index < THREADS; index++)
		CHECK(!pthread_create(threads + index, &attributes, wait_for_byte, (void *)(long)ends[0]));
	CHECK(!close(ends[1]));
	for (int index = 0; index < THREADS; index++)
		CHECK(!join(threads[index]));
}

CASE(the_stack_follows_its_limit)
{
	set_soft_limit(RLIMIT_STACK, 64 * MIB);
	volatile char *frame = alloca(48 * MIB);
	for (long offset = 48 * MIB - 1; offset > 0; offset -= 64 * PAGE)
		frame[offset] = 1;
}

CASE(mappings_need_no_descriptors)
{
	set_soft_limit(RLIMIT_NOFILE, 16);
	for (int count = 0; count < 100; count++) {
		int fd = file_of(PAGE);
		CHECK(mmap(NULL, PAGE, RW, MAP_SHARED, fd, 0) != MAP_FAILED && !close(fd));
	}
	int last = -1, ends[2];
	for (int fd; (fd = dup(0)) >= 0;)
		last = fd;
	CHECK(errno == EMFILE && last == 15 && !close(last));
	FAILS(pipe(ends), EMFILE);
	CHECK(eventfd(0, 0) == 15);
	FAILS(open("/", O_RDONLY), EMFILE);
}

CASE(a_mapping_keeps_record_locks_as_they_are)
{
	char path[64];
	int fd = file_of(PAGE);
	struct flock lock = { .l_type = F_WRLCK };
	sprintf(path, "/proc/self/fd/%d", fd);
	int other = open(path, O_RDWR);
	CHECK(!fcntl(fd, F_SETLK, &lock));
	for (int shared = 0; shared < 2; shared++) {
		char *page = mmap(NULL, PAGE, RW, shared ? MAP_SHARED : MAP_PRIVATE, fd, 0);
		CHECK(!mailbox || (!pin(0, page, PAGE, 1) && !ask(UNPIN, 0)));
		CHECK(!madvise(page, PAGE, MADV_DONTNEED) && !munmap(page, PAGE));
	}
	FAILS(fcntl(other, F_OFD_SETLK, &lock), EAGAIN);
}

CASE(memory_is_no_file_to_the_size_limit)
{
	char *pages = mmap(NULL, PAGE, PROT_READ, MAP_PRIVATE, file_of(PAGE), 0);
	set_soft_limit(RLIMIT_FSIZE, PAGE);
	CHECK(!mprotect(pages, PAGE, RW) && !(*pages)++);
	CHECK(!mailbox || (!pin(0, pages, PAGE, 1) && ask(SUM_PINNED, 0) == 1));
}

CASE(the_address_limit_counts_only_the_program)
{
	set_soft_limit(RLIMIT_AS, 1024 * MIB);
	join(start(stack_address, NULL));
	char *block = map(512 * MIB, 0);
	FAILS(mmap(NULL, 512 * MIB, RW, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), ENOMEM);
	FAILS(mremap(block, 512 * MIB, 1024 * MIB, MREMAP_MAYMOVE), ENOMEM);
	CHECK(!munmap(block, 512 * MIB) && map(512 * MIB, 0));
	FAILS(setrlimit(RLIMIT_AS, &((struct rlimit){ 2, 1 })), EINVAL);
}

CASE(the_data_limit_counts_only_private_writable_memory)
{
	set_soft_limit(RLIMIT_DATA, 6 * MIB);
	char *closed = mmap(NULL, 8 * MIB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	CHECK(mmap(NULL, 8 * MIB, RW, MAP_SHARED | MAP_ANONYMOUS, -1, 0) != MAP_FAILED && map(4 * MIB, 0));
	FAILS(mprotect(closed, 8 * MIB, RW), ENOMEM);
	while (launder(malloc(PAGE)))
		;
	/* For this the runner needs memory of its own. */
	FAILS(recv(0, mmap(NULL, 64 * MIB, RW, MAP_SHARED | MAP_ANONYMOUS, -1, 0), 64 * MIB, MSG_WAITALL), ENOTSOCK);
}

static long most_mappings(void)
{
	long most = 0;
	CHECK(fscanf(fopen("/proc/sys/vm/max_map_count", "r"), "%ld", &most) == 1);
	return most;
}

CASE(the_runner_survives_a_program_that_takes_all_mappings)
{
	/* Some distributions allow so many that using them up would take too long. */
	long pages = most_mappings() < 70000 ? 2 * most_mappings() : 4, page = 0;
	char *region = map(pages * PAGE, MAP_NORESERVE);
	char *stack = map(MIB, 0);
	pthread_attr_t attributes;
	pthread_t thread;
	while (page < pages && !mprotect(region + page * PAGE, PAGE, PROT_READ))
		page += 2;
	CHECK(pages == 4 || (page < pages && errno == ENOMEM));
	CHECK(!pthread_attr_init(&attributes) && !pthread_attr_setstack(&attributes, stack, MIB));
	CHECK(!pthread_create(&thread, &attributes, stack_address, NULL) && join(thread));
	CHECK(open("/proc/self/maps", O_RDONLY) >= 0);
}

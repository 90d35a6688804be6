CASE(fresh_pages_are_zero)
{
	char *pages = map(3 * PAGE, 0);
	memset(pages, 1, 3 * PAGE);
	CHECK(!madvise(pages, PAGE, MADV_DONTNEED) && !munmap(pages + PAGE, PAGE));
	FAILS(mprotect(pages, 3 * PAGE, RW), ENOMEM);
	int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
	FAILS(mmap(pages, PAGE, RW, flags, -1, 0), EEXIST);
	CHECK(mmap(pages + PAGE, PAGE, RW, flags, -1, 0) == pages + PAGE);
	CHECK(!pages[0] && !pages[PAGE] && pages[2 * PAGE]);

	char *heap = sbrk(2 * PAGE);
	heap[2 * PAGE - 1] = 1;
	CHECK(!brk(heap) && sbrk(2 * PAGE) == heap && !heap[2 * PAGE - 1]);
}

CASE(large_mappings_are_sparse_unless_populated)
{
	unsigned char resident;
	char *sparse = map(6ul << 30, MAP_NORESERVE);
	for (long gib = 0; gib < 6; gib++)
		sparse[gib << 30] = 1;
	CHECK(!mincore(sparse + (8 << 20), PAGE, &resident) && !(resident & 1));
	CHECK(!mincore(map(PAGE, MAP_NORESERVE | MAP_POPULATE), PAGE, &resident) && resident & 1);
}

CASE(files_map_shared_and_private)
{
	char byte;
	int fd = file_of(2 * PAGE);
	CHECK(pwrite(fd, "a", 1, PAGE) == 1);
	char *private = mmap(NULL, PAGE, RW, MAP_PRIVATE, fd, PAGE);
	char *shared = mmap(NULL, PAGE, RW, MAP_SHARED, fd, PAGE);
	CHECK(*private == 'a' && *shared == 'a');
	*private = 'b';
	CHECK(*shared == 'a');
	strcpy(shared, "/");
	CHECK(pread(fd, &byte, 1, PAGE) == 1 && byte == '/' && !access(shared, F_OK));
	CHECK(mmap(shared, PAGE, RW, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == shared);
	CHECK(!*shared && pread(fd, &byte, 1, PAGE) == 1 && byte == '/');
}

CASE(read_only_files_are_copied_only_for_writing)
{
	char byte;
	int fd = file_of(2 * PAGE + 1);
	char *pages = mmap(NULL, 3 * PAGE, PROT_READ, MAP_PRIVATE, fd, 0);
	CHECK(pwrite(fd, "/", 1, 0) == 1 && pwrite(fd, "ab", 2, 2 * PAGE - 1) == 2);
	CHECK(!access(pages, F_OK) && pages[2 * PAGE] == 'b' && !pages[3 * PAGE - 1]);
	CHECK(!mprotect(pages + PAGE, PAGE, RW) && pages[2 * PAGE - 1]++ == 'a');
	CHECK(pread(fd, &byte, 1, 2 * PAGE - 1) == 1 && byte == 'a' && !close(fd));
	char *moved = mremap(pages, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, map(PAGE, 0));
	CHECK(*moved == '/' && pages[2 * PAGE - 1] == 'b');
	CHECK(mmap(pages, 3 * PAGE, RW, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == pages);
	CHECK(!pages[0] && !memcmp(pages, pages + 1, 3 * PAGE - 1));
}

/* The runner itself reads the path and the list, and writes the pair and the results. */
static void calls_use(char *page)
{
	int *ends = (int *)page;
	struct pollfd *list = (struct pollfd *)(ends + 2);
	CHECK(!access(strcpy(page, "/"), F_OK) && !pipe(ends));
	*list = (struct pollfd){ ends[1], POLLOUT, 0 };
	CHECK(poll(list, 1, 0) == 1 && list->revents == POLLOUT);
}

CASE(calls_reach_every_kind_of_shared_mapping)
{
	int appended = file_of(PAGE);
	CHECK(!fcntl(appended, F_SETFL, O_APPEND));
	calls_use(mmap(NULL, PAGE, RW, MAP_SHARED, appended, 0));
	CHECK(lseek(appended, 0, SEEK_END) == PAGE);
	calls_use(mmap(NULL, PAGE, RW, MAP_SHARED, open("/dev/zero", O_RDWR), 0));
}

CASE(calls_fail_past_the_end_of_a_mapped_file)
{
	int fd = file_of(PAGE);
	char *shared = mmap(NULL, PAGE, RW, MAP_SHARED, fd, 0);
	char *private = mmap(NULL, PAGE, PROT_READ, MAP_PRIVATE, fd, 0);
	CHECK(!ftruncate(fd, 0));
	FAILS(pipe((int *)shared), EFAULT);
	FAILS(access(shared, F_OK), EFAULT);
	FAILS(access(private, F_OK), EFAULT);
	CHECK(lseek(fd, 0, SEEK_END) == 0);
}

static int is_mapped(void *page)
{
	return !madvise(page, PAGE, MADV_DONTNEED);
}

CASE(mappings_shrink_grow_and_move)
{
	char *pages = map(4 * PAGE, 0), *target = map(3 * PAGE, 0);
	memset(pages, 1, 4 * PAGE);
	CHECK(mremap(pages, 3 * PAGE, PAGE, 0) == pages && !is_mapped(pages + PAGE));
	CHECK(mremap(pages, PAGE, 2 * PAGE, 0) == pages && pages[0] && !pages[PAGE]);
	FAILS(mremap(pages, 2 * PAGE, 4 * PAGE, 0), ENOMEM);
	FAILS(mremap(pages, 4 * PAGE, 5 * PAGE, MREMAP_MAYMOVE), EFAULT);
	FAILS(mremap(pages + 1, PAGE, PAGE, 0), EINVAL);
	FAILS(mremap(pages, PAGE, 0, 0), EINVAL);
	FAILS(mremap(pages, 2 * PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, pages + PAGE), EINVAL);

	strcpy(pages + PAGE, "/");
	char *moved = mremap(pages, 2 * PAGE, 9 * PAGE, MREMAP_MAYMOVE);
	CHECK(moved != pages && moved[0] && !moved[8 * PAGE] && !access(moved + PAGE, F_OK));
	CHECK(!is_mapped(pages) && pages[3 * PAGE]);
	int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
	CHECK(mmap(pages, PAGE, RW, flags, -1, 0) == pages && !pages[0] && moved[0]);

	/* To other addresses, and back to the first ones. */
	moved[2 * PAGE] = 3;
	for (int step = 0; step < 2; step++, moved = target, target = pages) {
		CHECK(mremap(moved, 3 * PAGE, 3 * PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, target) == target);
		CHECK(target[0] == 1 && target[PAGE] == '/' && target[2 * PAGE] == 3 && !is_mapped(moved));
	}
	CHECK(!munmap(pages, 3 * PAGE) && mmap(pages, 3 * PAGE, RW, flags, -1, 0) == pages);
	CHECK(!pages[0] && !pages[PAGE] && !pages[2 * PAGE]);
}

CASE(shared_files_move_and_grow)
{
	int fd = file_of(4 * PAGE);
	CHECK(pwrite(fd, "a", 1, PAGE) == 1 && pwrite(fd, "b", 1, 3 * PAGE) == 1);
	char *pages = mmap(NULL, 2 * PAGE, RW, MAP_SHARED, fd, PAGE);
	char *moved = mremap(pages, PAGE, 3 * PAGE, MREMAP_MAYMOVE);
	CHECK(moved != pages && moved[0] == 'a' && moved[2 * PAGE] == 'b');
}

CASE(segments_attach_until_the_last_detach)
{
	int id = shmget(IPC_PRIVATE, PAGE + 1, IPC_CREAT | 0600);
	char *first = shmat(id, NULL, 0), *second = map(2 * PAGE, 0);
	CHECK(!shmctl(id, IPC_RMID, NULL) && first != MAP_FAILED);
	FAILS(shmdt(second), EINVAL);
	FAILS(shmat(id, second, 0), EINVAL);
	CHECK(shmat(id, second, SHM_REMAP | SHM_RDONLY) == second);
	first[PAGE] = 7;
	FAILS(shmdt(first + PAGE), EINVAL);
	CHECK(!shmdt(first) && !is_mapped(first + PAGE) && second[PAGE] == 7 && !shmdt(second));
	FAILS(shmat(id, NULL, 0), EINVAL);
	FAILS(shmget(IPC_PRIVATE, 0, 0600), EINVAL);
}

CASE(offer_a_segment)
{
	int id = shmget(IPC_PRIVATE, PAGE, 0600);
	volatile char *shared = shmat(id, NULL, 0);
	CHECK(!shmctl(id, IPC_RMID, NULL) && dprintf(1, "segment %d\n", id) > 0);
	CHECK(getchar() != EOF && *shared == 9);
}

CASE(write_to_a_segment)
{
	*(volatile char *)shmat(atoi(getenv("OFFER")), NULL, 0) = 9;
}

static char zeroed_data[3 * PAGE];

CASE(discarded_pages_show_their_origin_again)
{
	int fd = file_of(PAGE);
	CHECK(pwrite(fd, "f", 1, 0) == 1);
	struct { char *page, afterwards; } kinds[] = {
		{ (char *)((uintptr_t)(zeroed_data + 2 * PAGE) & -PAGE), 0 },
		{ mmap(NULL, PAGE, RW, MAP_PRIVATE, open("/dev/zero", O_RDWR), 0), 0 },
		{ mmap(NULL, PAGE, RW, MAP_PRIVATE, fd, 0), 'f' },
		{ mmap(NULL, PAGE, RW, MAP_SHARED | MAP_ANONYMOUS, -1, 0), 'x' },
	};
	for (int kind = 0; kind < 4; kind++) {
		*kinds[kind].page = 'x';
		CHECK(!madvise(kinds[kind].page, PAGE, MADV_DONTNEED));
		CHECK(*kinds[kind].page == kinds[kind].afterwards);
	}
}

CASE(a_private_mapping_shows_what_its_file_gains)
{
	int fd = file_of(PAGE);
	volatile char *pages = mmap(NULL, 4 * PAGE, PROT_READ, MAP_PRIVATE, fd, 0);
	CHECK(pwrite(fd, "n", 1, 2 * PAGE) == 1 && pages[2 * PAGE] == 'n');
}

CASE(bad_mappings_fail_as_on_linux)
{
	int fd = file_of(2 * MIB), read_only = open("/proc/self/exe", O_RDONLY);
	FAILS(mmap(NULL, 2 * MIB, RW, MAP_SHARED | MAP_HUGETLB, fd, 0), EINVAL);
	FAILS(mmap(NULL, PAGE, RW, 0, fd, 0), EINVAL);
	FAILS(mmap(NULL, PAGE, RW, MAP_SHARED, read_only, 0), EACCES);
	FAILS(mmap(NULL, PAGE, RW, MAP_PRIVATE, open("/dev/null", O_RDWR), 0), ENODEV);
	FAILS(mmap(NULL, PAGE, PROT_READ, MAP_PRIVATE, open("/", O_PATH), 0), EBADF);
	char *page = mmap(NULL, PAGE, PROT_READ, MAP_SHARED, read_only, 0);
	FAILS(mprotect(page, PAGE, RW), EACCES);
	FAILS(mprotect(page, PAGE, 0x40), EINVAL);
	FAILS(madvise(page, PAGE, MADV_FREE), EINVAL);
	FAILS(madvise(page, PAGE, 77), EINVAL);
	FAILS(mmap(page, PAGE, RW, MAP_SHARED | MAP_FIXED, read_only, 0), EACCES);
	CHECK(page[1] == 'E' && !munmap(page, PAGE));
	FAILS(msync(page, PAGE, MS_SYNC), ENOMEM);
}

/* PMIx and OpenSHMEM ask for the first two. The third is the APIC's physical address. */
CASE(a_program_can_choose_its_addresses)
{
	uintptr_t wishes[] = { 0x2af768000000, 0xff000000, 0xfee00000, 0x3fffff000000 };
	for (int index = 0; index < 4; index++) {
		long len = index == 2 ? MIB : 256 * MIB;
		char *pages = mmap((void *)wishes[index], len, RW, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
		CHECK(pages == (char *)wishes[index] && !access(strcpy(pages + len - 2, "/"), F_OK));
		CHECK(!(*pages)++ && *(volatile char *)pages == 1);
	}
}

/* Whether the line of `maps` for `address` has these rights and ends so. */
static int is_listed(const void *address, const char *rights, const char *ending)
{
	char line[PAGE], found[8];
	uintptr_t first, end;
	for (FILE *maps = fopen("/proc/self/maps", "r"); fgets(line, sizeof line, maps);) {
		CHECK(sscanf(line, "%lx-%lx %4s", &first, &end, found) == 3);
		if (first <= (uintptr_t)address && (uintptr_t)address < end)
			return !strcmp(found, rights) && !strcmp(line + strlen(line) - strlen(ending), ending);
	}
	return 0;
}

CASE(proc_lists_the_programs_mappings)
{
	static int data = 1;
	pthread_attr_t attributes;
	void *stack;
	size_t size;
	CHECK(is_listed(is_listed, "r-xp", "/cases\n") && is_listed(&data, "rw-p", "/cases\n"));
	CHECK(is_listed(&size, "rw-p", " [stack]\n") && is_listed(malloc(1), "rw-p", " [heap]\n"));
	CHECK(is_listed(mmap(NULL, 1, PROT_READ, MAP_SHARED, file_of(1), 0), "r--s", " /memfd:case (deleted)\n"));
	CHECK(is_listed(mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), "---p", " 00:00 0 \n"));
	CHECK(!pthread_getattr_np(pthread_self(), &attributes));
	CHECK(!pthread_attr_getstack(&attributes, &stack, &size) && (uintptr_t)&size - (uintptr_t)stack < size);
}

static void *stack_address(void *unused)
{
	(void)unused;
	return __builtin_frame_address(0);
}

CASE(stacks_lie_below_4_gib)
{
	CHECK((uintptr_t)stack_address(NULL) >> 32 == 0);
	CHECK((uintptr_t)join(start(stack_address, NULL)) >> 32 == 0);
	CHECK((uintptr_t)map(PAGE, MAP_32BIT) >> 31 == 0);
}

CASE(bad_pointers_give_efault)
{
	/* The last of these is the runner's own stack. */
	uintptr_t bad[] = { 8, 0x40000, 0x50000000, -PAGE, 0 };
	char line[512];
	for (FILE *maps = fopen("/proc/self/smaps", "r"); fgets(line, sizeof line, maps);)
		if (strstr(line, "[stack]"))
			bad[4] = strtoul(line, NULL, 16);
	int zero = open("/dev/zero", O_RDONLY);
	for (int index = 0; index < 5; index++) {
		struct iovec buffer = { (void *)bad[index], 1 };
		FAILS(syscall(SYS_read, zero, bad[index], 1), EFAULT);
		FAILS(readv(zero, &buffer, 1), EFAULT);
		FAILS(syscall(SYS_open, bad[index], O_RDONLY), EFAULT);
		FAILS(syscall(SYS_uname, bad[index]), EFAULT);
		FAILS(syscall(SYS_poll, bad[index], 1, 0), EFAULT);
		FAILS(syscall(SYS_pipe, bad[index]), EFAULT);
	}
	FAILS(syscall(SYS_read, zero, "read-only", 1), EFAULT);
	FAILS(mmap((void *)bad[4], PAGE, RW, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0), ENOMEM);
}

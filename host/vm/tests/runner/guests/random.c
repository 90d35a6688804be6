/*
 * Random changes to memory on several threads. Each thread prints what it saw, and a guest must
 * print what Linux does. There the pages that `vmsplice` puts into a pipe stand in for a pin.
 */
enum { WALKERS = 4, WALK_STEPS = 500, ARENA_PAGES = 40, LONGEST = 6, FILE_PAGES = 8, WALKER_PINS = 3 };
#define ARENAS ((char *)0x2af768000000)

struct walker {
	unsigned seed;
	char (*pages)[PAGE];
	/* Neighbours with the same number are certain to be one mapping. Zero is none. */
	int mapping[ARENA_PAGES], mappings;
	int file, zero, first_slot;
	struct { int len, pipe[2]; } pins[WALKER_PINS];
	FILE *log;
	char *text;
	size_t text_len;
};

static __thread sigjmp_buf after_fault;
static __thread siginfo_t last_fault;
static pthread_mutex_t mailbox_lock = PTHREAD_MUTEX_INITIALIZER;

static void note_fault(int signal, siginfo_t *info, void *context)
{
	(void)signal, (void)context;
	last_fault = *info;
	siglongjmp(after_fault, 1);
}

static int below(struct walker *walker, int limit)
{
	return rand_r(&walker->seed) % limit;
}

static int log_result(struct walker *walker, const char *call, int failed)
{
	fprintf(walker->log, " %s %d", call, failed ? errno : 0);
	return !failed;
}

static void renumber(struct walker *walker, int first, int count, int mapped)
{
	walker->mappings++;
	for (int page = first; page < first + count; page++)
		walker->mapping[page] = mapped ? walker->mappings : 0;
}

/* Adds `amount` to a page's first byte, or only reads that. Returns whether it could. */
static int touch(struct walker *walker, int page, int amount)
{
	volatile char *byte = walker->pages[page];
	if (sigsetjmp(after_fault, 0)) {
		long offset = (char *)last_fault.si_addr - (char *)walker->pages;
		fprintf(walker->log, " signal %d.%d at %ld", last_fault.si_signo, last_fault.si_code, offset);
		return 0;
	}
	fprintf(walker->log, " %d", amount ? *byte += amount : *byte);
	return 1;
}

static void map_any_kind(struct walker *walker, int first, int count)
{
	int kinds[][2] = {
		{ MAP_PRIVATE | MAP_ANONYMOUS, -1 }, { MAP_PRIVATE | MAP_ANONYMOUS, -1 },
		{ MAP_SHARED | MAP_ANONYMOUS, -1 }, { MAP_PRIVATE, walker->zero },
		{ MAP_PRIVATE, walker->file }, { MAP_SHARED, walker->file },
	};
	int *kind = kinds[below(walker, 6)], rights = below(walker, 5) ? RW : PROT_READ;
	int flags = kind[0] | (below(walker, 4) ? MAP_FIXED : MAP_FIXED_NOREPLACE);
	off_t offset = kind[1] == walker->file ? below(walker, FILE_PAGES) * PAGE : 0;
	void *mapped = mmap(walker->pages + first, count * PAGE, rights, flags, kind[1], offset);
	if (log_result(walker, "mmap", mapped == MAP_FAILED))
		renumber(walker, first, count, 1);
}

static void protect_pages(struct walker *walker, int first, int count)
{
	int rights[] = { PROT_NONE, PROT_READ, RW, RW };
	log_result(walker, "mprotect", mprotect(walker->pages + first, count * PAGE, rights[below(walker, 4)]));
	for (int page = first, old = 0; page < first + count; page++) {
		walker->mappings += walker->mapping[page] != old;
		old = walker->mapping[page];
		walker->mapping[page] = old ? walker->mappings : 0;
	}
}

static void remap_pages(struct walker *walker, int first, int most)
{
	int count = 1, new_count = 1 + below(walker, LONGEST), way = below(walker, 3);
	int target = below(walker, ARENA_PAGES - LONGEST), fixed = MREMAP_MAYMOVE | MREMAP_FIXED;
	while (count < most && walker->mapping[first + count] == walker->mapping[first])
		count++;
	/* Whether a call that fails has unmapped its target depends on the kernel's version. */
	if (way == 2 && !walker->mapping[first])
		return;
	void *old = walker->pages + first, *chosen = walker->pages + target;
	void *new = mremap(old, count * PAGE, new_count * PAGE, (int[]){ 0, MREMAP_MAYMOVE, fixed }[way], chosen);
	if (!log_result(walker, "mremap", new == MAP_FAILED))
		return;
	if (new != old && new != chosen)
		CHECK(mremap(new, new_count * PAGE, new_count * PAGE, fixed, chosen) == chosen);
	renumber(walker, first, count, 0);
	renumber(walker, new == old ? first : target, new_count, 1);
}

static void end_pin(struct walker *walker, int slot)
{
	int len = walker->pins[slot].len;
	unsigned char bytes[LONGEST * PAGE];
	uint64_t sum = 0;
	if (mailbox) {
		pthread_mutex_lock(&mailbox_lock);
		sum = ask(SUM_PINNED, walker->first_slot + slot);
		out(UNPIN, walker->first_slot + slot);
		pthread_mutex_unlock(&mailbox_lock);
	} else {
		CHECK(read(walker->pins[slot].pipe[0], bytes, len) == len);
		for (int index = 0; index < len; index++)
			sum += bytes[index];
	}
	fprintf(walker->log, " pinned %lu", sum);
	walker->pins[slot].len = 0;
}

static void pin_pages(struct walker *walker, int first, int most)
{
	int slot = below(walker, WALKER_PINS), count = 0;
	if (walker->pins[slot].len)
		end_pin(walker, slot);
	/* A pin for writing gives the program its own copy of each page. For `vmsplice` this does. */
	while (count < most && touch(walker, first + count, 1))
		count++;
	struct iovec pages = { walker->pages + first, walker->pins[slot].len = count * PAGE };
	if (count && mailbox) {
		pthread_mutex_lock(&mailbox_lock);
		CHECK(!pin(walker->first_slot + slot, pages.iov_base, pages.iov_len, 1));
		pthread_mutex_unlock(&mailbox_lock);
	} else if (count) {
		CHECK(vmsplice(walker->pins[slot].pipe[1], &pages, 1, 0) == count * PAGE);
	}
}

static void *walk(void *argument)
{
	struct walker *walker = argument;
	for (int step = 0; step < WALK_STEPS; step++) {
		int first = below(walker, ARENA_PAGES - LONGEST + 1), count = 1 + below(walker, LONGEST);
		char *start = walker->pages[first], value = 1 + below(walker, 100);
		off_t offset = below(walker, FILE_PAGES) * PAGE;
		fprintf(walker->log, "step %d, %d pages at %d:", step, count, first);
		switch (below(walker, 12)) {
		case 0 ... 2:
			map_any_kind(walker, first, count);
			break;
		case 3:
			log_result(walker, "munmap", munmap(start, count * PAGE));
			renumber(walker, first, count, 0);
			break;
		case 4:
			protect_pages(walker, first, count);
			break;
		case 5:
			log_result(walker, "madvise", madvise(start, count * PAGE, MADV_DONTNEED));
			break;
		case 6 ... 7:
			remap_pages(walker, first, count);
			break;
		case 8 ... 9:
			pin_pages(walker, first, count);
			break;
		case 10:
			CHECK(pwrite(walker->file, &value, 1, offset) == 1);
			break;
		default:
			log_result(walker, "pread", pread(walker->file, start, 1, offset) < 0);
		}
		for (int look = 0; look < 3; look++)
			touch(walker, below(walker, ARENA_PAGES), look ? 0 : value);
		fputc('\n', walker->log);
	}
	return NULL;
}

CASE(random_changes)
{
	static struct walker walkers[WALKERS];
	pthread_t threads[WALKERS];
	handle(SIGSEGV, note_fault, SA_NODEFER);
	handle(SIGBUS, note_fault, SA_NODEFER);
	for (int index = 0; index < WALKERS; index++) {
		struct walker *walker = walkers + index;
		walker->seed = atoi(getenv("SEED")) * WALKERS + index;
		/* Arenas touch, so one thread's pin also moves pages of the next. */
		walker->pages = (void *)(ARENAS + index * ARENA_PAGES * PAGE);
		walker->file = file_of(FILE_PAGES * PAGE);
		walker->zero = open("/dev/zero", O_RDWR);
		walker->first_slot = index * WALKER_PINS;
		walker->log = open_memstream(&walker->text, &walker->text_len);
		for (int slot = 0; slot < WALKER_PINS; slot++)
			CHECK(!pipe(walker->pins[slot].pipe));
		threads[index] = start(walk, walker);
	}
	for (int index = 0; index < WALKERS; index++) {
		join(threads[index]);
		CHECK(!fclose(walkers[index].log));
		printf("thread %d\n%s", index, walkers[index].text);
	}
}

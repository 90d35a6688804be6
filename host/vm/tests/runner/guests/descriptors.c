CASE(poll_select_and_epoll_see_the_same)
{
	int idle = eventfd(0, 0), ready = dup2(eventfd(1, 0), 200), epoll = epoll_create1(0);
	struct pollfd list[] = { { idle, POLLIN, 0 }, { ready, POLLIN, 0 }, { 201, POLLIN, 0 }, { -1, 0, 0 } };
	CHECK(poll(list, 4, 0) == 2 && list[1].fd == 200);
	CHECK(!list[0].revents && list[1].revents == POLLIN && list[2].revents == POLLNVAL);

	fd_set set;
	FD_ZERO(&set);
	FD_SET(idle, &set);
	FD_SET(ready, &set);
	CHECK(select(201, &set, NULL, NULL, NULL) == 1 && FD_ISSET(ready, &set) && !FD_ISSET(idle, &set));

	struct epoll_event event = { EPOLLIN, { .u64 = 77 } }, got;
	CHECK(!epoll_ctl(epoll, EPOLL_CTL_ADD, ready, &event));
	CHECK(epoll_wait(epoll, &got, 1, -1) == 1 && got.data.u64 == 77);
}

CASE(sockets_connect_on_loopback)
{
	struct addrinfo *found, hints = { .ai_socktype = SOCK_STREAM };
	char byte;
	CHECK(!getaddrinfo("127.0.0.1", "0", &hints, &found));
	int server = socket(AF_INET, SOCK_STREAM, 0), client = socket(AF_INET, SOCK_STREAM, 0);
	CHECK(!setsockopt(server, SOL_SOCKET, SO_REUSEADDR, &(int){ 1 }, sizeof(int)));
	int delay_is_off = 0;
	CHECK(!setsockopt(client, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int)));
	CHECK(!getsockopt(client, IPPROTO_TCP, TCP_NODELAY, &delay_is_off, &(socklen_t){ sizeof(int) }) && delay_is_off);
	CHECK(!bind(server, found->ai_addr, found->ai_addrlen) && !listen(server, 1));
	CHECK(!getsockname(server, found->ai_addr, &found->ai_addrlen));
	CHECK(!connect(client, found->ai_addr, found->ai_addrlen) && send(client, "x", 1, 0) == 1);
	CHECK(recv(accept(server, NULL, NULL), &byte, 1, 0) == 1 && byte == 'x');
}

CASE(descriptors_travel_over_sockets)
{
	int pair[2], event = eventfd(42, 0), received;
	eventfd_t value;
	char byte = 'x';
	union { struct cmsghdr header; char room[CMSG_SPACE(sizeof(int))]; } control = {
		{ CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS }
	};
	struct msghdr message = { NULL, 0, &(struct iovec){ &byte, 1 }, 1, &control, sizeof control, 0 };
	memcpy(CMSG_DATA(&control.header), &event, sizeof event);
	CHECK(!socketpair(AF_UNIX, SOCK_DGRAM, 0, pair) && sendmsg(pair[0], &message, 0) == 1);
	memset(&control, 0, sizeof control);
	CHECK(recvmsg(pair[1], &message, 0) == 1 && message.msg_controllen == sizeof control);
	memcpy(&received, CMSG_DATA(&control.header), sizeof received);
	CHECK(received > pair[1] && !eventfd_read(received, &value) && value == 42);
}

CASE(proc_names_the_program_and_its_descriptors)
{
	char target[4096] = "", byte;
	int ends[2];
	CHECK(readlink("/proc/self/exe", target, sizeof target - 1) > 0);
	CHECK(!strcmp(strrchr(target, '/'), "/cases"));
	CHECK(!pipe(ends) && !dup2(ends[0], 0) && write(ends[1], "x", 1) == 1);
	CHECK(read(open("/dev/stdin", O_RDONLY), &byte, 1) == 1 && byte == 'x');
}

CASE(names_in_the_descriptor_folder_are_the_programs)
{
	struct stat status;
	int folder = open("/proc/self/fd", O_RDONLY), ends[2];
	CHECK(!pipe(ends) && dup2(ends[0], 200) == 200 && !syscall(SYS_close_range, folder + 1, 199, 0));
	CHECK(!fstatat(folder, "200", &status, 0) && S_ISFIFO(status.st_mode));
	for (int fd = folder + 1; fd < 64; fd++) {
		char name[16];
		sprintf(name, "%d", fd);
		FAILS(fstatat(folder, name, &status, 0), ENOENT);
	}
}

CASE(select_reads_no_further_than_the_table)
{
	struct { fd_set set; char neighbour[PAGE]; } memory;
	memset(&memory, 0xff, sizeof memory);
	FD_ZERO(&memory.set);
	FD_SET(eventfd(0, 0), &memory.set);
	CHECK(syscall(SYS_select, 8 * sizeof memory, NULL, &memory, NULL, NULL) == 1);
}

static void *fill_a_slot(void *list)
{
	struct pollfd *slots = list;
	usleep(20000);
	slots[1].fd = 1;
	CHECK(!eventfd_write(slots[0].fd, 1));
	return NULL;
}

CASE(poll_writes_only_its_results)
{
	struct pollfd slots[] = { { eventfd(0, 0), POLLIN, 0 }, { -1, 0, POLLIN } };
	pthread_t other = start(fill_a_slot, slots);
	CHECK(poll(slots, 2, -1) == 1 && !join(other));
	CHECK(slots[0].revents == POLLIN && slots[1].fd == 1 && !slots[1].revents);
}

CASE(a_link_to_stdout_follows_a_redirection)
{
	char link[64];
	int saved = dup(1), file = file_of(0);
	sprintf(link, "/tmp/verbring-link-%d", getpid());
	CHECK(!symlink("/dev/stdout", link) && dup2(file, 1) == 1);
	int linked = open(link, O_WRONLY);
	CHECK(!unlink(link) && write(linked, "x", 1) == 1 && dup2(saved, 1) == 1);
	CHECK(lseek(file, 0, SEEK_END) == 1);
}

CASE(offer_a_descriptor)
{
	CHECK(dup2(file_of(0), 50) == 50 && dprintf(1, "process %d\n", getpid()) > 0);
	CHECK(getchar() != EOF && lseek(50, 0, SEEK_END) == 5);
}

CASE(open_a_peers_descriptor)
{
	char path[64];
	sprintf(path, "/proc/%s/fd/50", getenv("OFFER"));
	CHECK(write(open(path, O_WRONLY), "hello", 5) == 5);
	sprintf(path, "/proc/%s/fd/9", getenv("OFFER"));
	FAILS(open(path, O_RDONLY), ENOENT);
}

CASE(close_stdout_and_wait)
{
	CHECK(!close(1) && getchar() == EOF);
	_exit(0);
}

CASE(redirect_stderr_and_fault)
{
	CHECK(dup2(open("/dev/null", O_WRONLY), 2) == 2 && !close(2));
	case_null_pointer();
}

// channels ADDRESS: an event channel is a file that blocks, polls and closes as Linux's does.

#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <sys/uio.h>
#include <unistd.h>

#define CHECK(condition) \
    do { \
        if (!(condition)) { \
            fprintf(stderr, "line %d: %s (errno %d)\n", __LINE__, #condition, errno); \
            exit(1); \
        } \
    } while (0)

enum { LONG_MS = 60000 };

static struct sockaddr_in address = {.sin_family = AF_INET};
static volatile sig_atomic_t ticks;

static struct rdma_event_channel *new_channel(void) {
    struct rdma_event_channel *channel = rdma_create_event_channel();
    CHECK(channel);
    return channel;
}

static struct rdma_cm_id *new_id(struct rdma_event_channel *channel) {
    struct rdma_cm_id *id;
    CHECK(rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) == 0);
    return id;
}

static void resolve(struct rdma_cm_id *id) {
    CHECK(rdma_resolve_addr(id, NULL, (struct sockaddr *)&address, LONG_MS) == 0);
}

static int is_readable(struct rdma_event_channel *channel, int milliseconds) {
    struct pollfd watched = {.fd = channel->fd, .events = POLLIN};
    return poll(&watched, 1, milliseconds) == 1;
}

static void expect(struct rdma_event_channel *channel, enum rdma_cm_event_type type) {
    struct rdma_cm_event *event;
    CHECK(rdma_get_cm_event(channel, &event) == 0 && event->event == type);
    rdma_ack_cm_event(event);
}

static void readable_exactly_while_an_event_waits(void) {
    struct rdma_event_channel *channel = new_channel();
    struct rdma_cm_event *event;
    CHECK(fcntl(channel->fd, F_SETFL, O_NONBLOCK) == 0);
    CHECK(!is_readable(channel, 0) && rdma_get_cm_event(channel, &event) == -1 && errno == EAGAIN);

    int epoll = epoll_create1(0);
    struct epoll_event edge = {.events = EPOLLIN | EPOLLET};
    CHECK(epoll_ctl(epoll, EPOLL_CTL_ADD, channel->fd, &edge) == 0);
    struct rdma_cm_id *ids[] = {new_id(channel), new_id(channel), new_id(channel)};
    for (int i = 0; i < 3; i++) {
        resolve(ids[i]);
        CHECK(epoll_wait(epoll, &edge, 1, LONG_MS) == 1);
    }
    for (int i = 0; i < 2; i++) {
        expect(channel, RDMA_CM_EVENT_ADDR_RESOLVED);
        CHECK(is_readable(channel, 0));
    }
    char bytes[8] = {99};
    struct iovec part = {bytes, sizeof bytes};
    CHECK(read(channel->fd, bytes, sizeof bytes) == -1 && errno == EINVAL);
    CHECK(readv(channel->fd, &part, 1) == -1 && writev(channel->fd, &part, 1) == -1);
    CHECK(is_readable(channel, 0));
    // An identifier takes its events along.
    CHECK(rdma_destroy_id(ids[2]) == 0 && !is_readable(channel, 0));
    CHECK(rdma_resolve_route(ids[0], LONG_MS) == 0 && is_readable(channel, LONG_MS));
    struct rdma_event_channel *other = new_channel();
    CHECK(rdma_migrate_id(ids[0], other) == 0 && !is_readable(channel, 0) && is_readable(other, 0));
    expect(other, RDMA_CM_EVENT_ROUTE_RESOLVED);
    CHECK(!is_readable(other, 0));

    // The path has come through ibv_copy_path_rec_from_kern.
    struct ibv_port_attr port;
    struct ibv_sa_path_rec *path = ids[0]->route.path_rec;
    CHECK(ibv_query_port(ids[0]->verbs, ids[0]->port_num, &port) == 0);
    CHECK(ids[0]->route.num_paths == 1 && path->pkey == 0xffff && path->mtu == port.active_mtu);
    CHECK((!port.lid || ntohs(path->slid) == port.lid) && path->reversible && path->mtu_selector == 2);
}

static void count_tick(int signal) {
    (void)signal;
    ticks++;
}

static void tick_every(int microseconds, int flags) {
    struct sigaction action = {.sa_handler = count_tick, .sa_flags = flags};
    struct itimerval period = {{0, microseconds}, {0, microseconds}};
    CHECK(sigaction(SIGALRM, &action, NULL) == 0 && setitimer(ITIMER_REAL, &period, NULL) == 0);
}

static void *resolve_after_some_ticks(void *id) {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, NULL);
    for (int first = ticks; ticks < first + 3;)
        usleep(1000);
    resolve(id);
    return NULL;
}

static void signals_interrupt_or_restart_a_wait(void) {
    struct rdma_event_channel *channel = new_channel();
    struct rdma_cm_event *event;
    tick_every(50000, 0);
    CHECK(rdma_get_cm_event(channel, &event) == -1 && errno == EINTR);
    tick_every(50000, SA_RESTART);
    pthread_t helper;
    CHECK(pthread_create(&helper, NULL, resolve_after_some_ticks, new_id(channel)) == 0);
    expect(channel, RDMA_CM_EVENT_ADDR_RESOLVED);
    tick_every(0, SA_RESTART);
    pthread_join(helper, NULL);
}

static void *wait_for_an_address(void *channel) {
    expect(channel, RDMA_CM_EVENT_ADDR_RESOLVED);
    return NULL;
}

static void each_waiting_thread_gets_an_event(void) {
    struct rdma_event_channel *channel = new_channel();
    pthread_t waiters[4];
    for (int i = 0; i < 4; i++)
        CHECK(pthread_create(&waiters[i], NULL, wait_for_an_address, channel) == 0);
    for (int i = 0; i < 4; i++)
        resolve(new_id(channel));
    for (int i = 0; i < 4; i++)
        pthread_join(waiters[i], NULL);
    CHECK(!is_readable(channel, 0));
}

static void the_last_close_frees_the_ports(void) {
    struct rdma_event_channel *channel = new_channel();
    struct rdma_cm_id *first = new_id(channel), *second = new_id(new_channel());
    struct stat about;
    CHECK(fstat(channel->fd, &about) == 0 && S_ISCHR(about.st_mode));
    CHECK(fcntl(channel->fd, F_GETFD) == FD_CLOEXEC);
    CHECK(write(channel->fd, "x", 1) == -1 && errno == EINVAL);

    int original = channel->fd;
    channel->fd = dup(original);
    CHECK(close(original) == 0 && rdma_bind_addr(first, (struct sockaddr *)&address) == 0);
    struct sockaddr *taken = rdma_get_local_addr(first);
    CHECK(rdma_bind_addr(second, taken) == -1 && errno == EADDRINUSE);
    CHECK(close(channel->fd) == 0 && rdma_bind_addr(second, taken) == 0);
}

int main(int count, char **arguments) {
    CHECK(count == 2 && inet_pton(AF_INET, arguments[1], &address.sin_addr) == 1);
    readable_exactly_while_an_event_waits();
    signals_interrupt_or_restart_a_wait();
    each_waiting_thread_gets_an_event();
    the_last_close_frees_the_ports();
    puts("passed");
}

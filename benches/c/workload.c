/* The workload of verbring bench as an ordinary verbs program. It does the same jobs with the same
 * checks as benches/src/workload, and benches/src/protocol.rs defines its input and output.
 *
 *     cc -O2 -pthread -o workload benches/c/workload.c -libverbs
 *     verbring bench --guest ./workload
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>

#include "messages.h"
#include "writes.h"

enum { MAX_THREADS = 255, DOORBELL = 0x6a0 };

static void nothing(void)
{
}

static void ring_doorbell(void)
{
    __asm__ volatile("outl %0, %1" : : "a"(0), "d"((uint16_t)DOORBELL));
}

static struct writer *writer(uint64_t flows)
{
    static struct writer *writers[MAX_FLOWS + 1];
    REQUIRE(flows >= 1 && flows <= MAX_FLOWS);
    return writers[flows] ? writers[flows] : (writers[flows] = new_writer(flows));
}

struct thread {
    pthread_t id;
    int cpu;
    uint64_t duration;
    pthread_barrier_t *start;
    struct writer *writer;
    struct outcome outcome;
};

static void *run_thread(void *argument)
{
    struct thread *thread = argument;
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    CPU_SET(thread->cpu, &cpus);
    REQUIRE(sched_setaffinity(0, sizeof cpus, &cpus) == 0);
    pthread_barrier_wait(thread->start);
    thread->outcome = stream_writes(thread->writer, 8, 1, thread->duration, nothing);
    return NULL;
}

static struct outcome in_threads(uint64_t count, uint64_t duration)
{
    static struct thread threads[MAX_THREADS];
    pthread_barrier_t start;
    cpu_set_t cpus;
    int cpu = -1;
    REQUIRE(count <= MAX_THREADS && pthread_barrier_init(&start, NULL, count) == 0);
    REQUIRE(sched_getaffinity(0, sizeof cpus, &cpus) == 0);
    for (struct thread *thread = threads; thread < threads + count; thread++) {
        do
            cpu = (cpu + 1) % CPU_SETSIZE;
        while (!CPU_ISSET(cpu, &cpus));
        struct writer *own = thread->writer ? thread->writer : new_writer(1);
        *thread = (struct thread){.cpu = cpu, .duration = duration, .start = &start, .writer = own};
        REQUIRE(pthread_create(&thread->id, NULL, run_thread, thread) == 0);
    }
    struct outcome sum = {0};
    for (struct thread *thread = threads; thread < threads + count; thread++) {
        REQUIRE(pthread_join(thread->id, NULL) == 0);
        sum.operations += thread->outcome.operations;
        sum.nanos = MAX(sum.nanos, thread->outcome.nanos);
    }
    pthread_barrier_destroy(&start);
    return sum;
}

static void report(struct outcome o)
{
    printf("ok %lu %lu %lu %lu %lu\n", o.operations, o.nanos, o.p50, o.p99, o.fewest);
}

static void run(const char *line)
{
    static struct messenger *local, *remote;
    char name[16];
    uint64_t micros, a = 0, b = 0, c = 0;
    REQUIRE(sscanf(line, "%15s %lu %lu %lu %lu", name, &micros, &a, &b, &c) >= 2);
    uint64_t duration = micros * 1000;

    if (!strcmp(name, "write")) {
        report(stream_writes(writer(c), a, b, duration, nothing));
    } else if (!strcmp(name, "doorbell")) {
        report(stream_writes(writer(1), 8, 1, duration, ring_doorbell));
    } else if (!strcmp(name, "threads")) {
        report(in_threads(a, duration));
    } else if (!strcmp(name, "latency")) {
        report(write_one_by_one(writer(1), a * 1000, duration));
    } else if (!strcmp(name, "send")) {
        report(stream_sends(local ? local : (local = messenger_to_itself()), duration));
    } else if (!strcmp(name, "idle")) {
        add_idle(writer(1), a, b);
        puts("ok");
    } else if (!strcmp(name, "address")) {
        remote = unconnected_messenger();
        printf("ok %u %u\n", own_lid(), remote->sender->qp_num);
    } else if (remote && !strcmp(name, "connect")) {
        connect_qp(remote->sender, a, b);
        post_receives(remote);
        puts("ok");
    } else if (remote && !strcmp(name, "stream")) {
        report(stream_sends(remote, duration));
    } else if (remote && !strcmp(name, "sink")) {
        report(sink(remote));
    } else if (remote && !strcmp(name, "ping")) {
        report(ping(remote, duration));
    } else if (remote && !strcmp(name, "pong")) {
        report(pong(remote));
    } else {
        errx(1, "cannot do the job %s", name);
    }
}

int main(void)
{
    char line[256];
    setlinebuf(stdout);
    open_device();
    puts("ok");
    while (fgets(line, sizeof line, stdin))
        run(line);
}

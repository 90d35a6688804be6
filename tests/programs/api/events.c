/* Waiting for events, on a completion channel and on a context alike. */
#include "rig.h"

#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/epoll.h>

/* Long enough, as a rule, for another thread to fall asleep. No check depends on that. */
enum { PAUSE_US = 20000 };

static struct ibv_comp_channel *channel;
static struct ibv_cq *cq;
static struct ibv_qp *qp;
static struct ibv_async_event event;
static atomic_int signals, returned;

static void cause_completion(void)
{
	OK(ibv_req_notify_cq(cq, 0));
	write_to(qp, 1, memory.in, mr->rkey);
	COMPLETES(cq, 1, SUCCESS);
}

static int get_completion(void)
{
	struct ibv_cq *found;
	void *its_context;
	int result = ibv_get_cq_event(channel, &found, &its_context);

	CHECK(result || (found == cq && its_context == &channel));
	return result;
}

static void acknowledge_completion(void)
{
	ibv_ack_cq_events(cq, 1);
}

static void cause_drain(void)
{
	move(qp, (struct ibv_qp_attr){ .en_sqd_async_notify = 1 }, IBV_QPS_SQD,
	     IBV_QP_EN_SQD_ASYNC_NOTIFY);
	move(qp, (struct ibv_qp_attr){ 0 }, IBV_QPS_RTS, 0);
}

static int get_drain(void)
{
	int result = ibv_get_async_event(context, &event);

	CHECK(result || (event.event_type == IBV_EVENT_SQ_DRAINED && event.element.qp == qp));
	return result;
}

static void acknowledge_drain(void)
{
	ibv_ack_async_event(&event);
}

static struct source {
	int descriptor;
	void (*cause)(void);
	int (*get)(void);
	void (*acknowledge)(void);
} source;

static void create_queues(void)
{
	cq = MADE(ibv_create_cq(context, DEPTH, &channel, channel, 0));
	qp = looped(describe(IBV_QPT_RC, cq, cq));
}

static void *destroy_queues(void *unused)
{
	OK(ibv_destroy_qp(qp));
	OK(ibv_destroy_cq(cq));
	returned = 1;
	return unused;
}

static void *get_event(void *unused)
{
	(void)unused;
	intptr_t reason = source.get() ? errno : 0;

	returned = 1;
	return (void *)reason;
}

static pthread_t start(void *(*job)(void *))
{
	pthread_t thread;

	returned = 0;
	OK(pthread_create(&thread, NULL, job, NULL));
	usleep(PAUSE_US);
	EQUAL(returned, 0);
	return thread;
}

static intptr_t finish(pthread_t thread)
{
	void *result;

	OK(pthread_join(thread, &result));
	return (intptr_t)result;
}

static int readable(int timeout)
{
	return poll(&(struct pollfd){ .fd = source.descriptor, .events = POLLIN }, 1, timeout);
}

static void getting_blocks(void)
{
	pthread_t thread = start(get_event);

	source.cause();
	OK(finish(thread));
	source.acknowledge();
}

static void the_descriptor_is_readable_while_an_event_waits(void)
{
	int set = epoll_create1(0), flags = fcntl(source.descriptor, F_GETFL);
	struct epoll_event ready = { .events = EPOLLIN };

	OK(epoll_ctl(set, EPOLL_CTL_ADD, source.descriptor, &ready));
	OK(fcntl(source.descriptor, F_SETFL, flags | O_NONBLOCK));
	source.cause();
	EQUAL(epoll_wait(set, &ready, 1, -1), 1);
	source.cause();
	for (int taken = 0; taken < 2; taken++) {
		EQUAL(readable(-1), 1);
		EQUAL(epoll_wait(set, &ready, 1, 0), 1);
		OK(source.get());
		source.acknowledge();
	}
	EQUAL(readable(0) + epoll_wait(set, &ready, 1, 0), 0);
	MINUS_ONE(source.get(), EAGAIN);
	OK(fcntl(source.descriptor, F_SETFL, flags));
	OK(close(set));
}

static void count_signal(int number)
{
	signals += number == SIGUSR1;
}

static pthread_t start_with_handler(int flags)
{
	struct sigaction action = { .sa_handler = count_signal, .sa_flags = flags };

	signals = 0;
	OK(sigaction(SIGUSR1, &action, NULL));
	return start(get_event);
}

static void a_signal_interrupts(void)
{
	pthread_t thread = start_with_handler(0);

	for (; !returned; usleep(1000))
		pthread_kill(thread, SIGUSR1);
	EQUAL(finish(thread), EINTR);
}

static void a_signal_restarts(void)
{
	pthread_t thread = start_with_handler(SA_RESTART);

	for (; signals < 5 && !returned; usleep(1000))
		pthread_kill(thread, SIGUSR1);
	source.cause();
	OK(finish(thread));
	source.acknowledge();
}

static void a_waiting_thread_can_be_cancelled(void)
{
	pthread_t thread = start(get_event);

	OK(pthread_cancel(thread));
	EQUAL(finish(thread), (intptr_t)PTHREAD_CANCELED);
	getting_blocks();
}

static void destroying_waits_for_the_acknowledgement(void)
{
	source.cause();
	OK(source.get());
	pthread_t thread = start(destroy_queues);
	source.acknowledge();
	finish(thread);
	create_queues();
}

static void destroying_discards_what_was_not_fetched(void)
{
	source.cause();
	EQUAL(readable(-1), 1);
	destroy_queues(NULL);
	EQUAL(readable(0), 0);
	create_queues();
}

int main(void)
{
	open_device(NULL);
	channel = MADE(ibv_create_comp_channel(context));
	create_queues();
	struct source sources[] = {
		{ channel->fd, cause_completion, get_completion, acknowledge_completion },
		{ context->async_fd, cause_drain, get_drain, acknowledge_drain },
	};
	for (int index = 0; index < 2; index++) {
		source = sources[index];
		getting_blocks();
		the_descriptor_is_readable_while_an_event_waits();
		a_signal_interrupts();
		a_signal_restarts();
		a_waiting_thread_can_be_cancelled();
		destroying_waits_for_the_acknowledgement();
		destroying_discards_what_was_not_fetched();
	}
	EQUAL(ibv_destroy_comp_channel(channel), EBUSY);
	destroy_queues(NULL);
	OK(ibv_destroy_comp_channel(channel));

	/* This thread is still waiting when the program ends. */
	start(get_event);
	puts("passed");
}

/* Sends and receives of 8 bytes, within one adapter or between two subjects. */
#pragma once

#include "device.h"
#include "timing.h"

enum { MESSAGE = 8 };
/* Set in the wr_id of a receive. */
static const uint64_t RECEIVE = 1ull << 63;

struct messenger {
    struct ibv_cq *cq;
    struct ibv_qp *sender, *receiver;
    struct payload payload;
    struct ibv_send_wr request;
    struct ibv_sge element;
    uint64_t sent, acknowledged, received;
    /* The message with immediate data, which ends a job, has arrived. */
    bool ended;
};

static inline void post_receive(struct messenger *m, uint64_t n)
{
    char *target = m->payload.slots + n % RECEIVES * MESSAGE;
    struct ibv_sge sge = {(uintptr_t)target, MESSAGE, m->payload.lkey};
    struct ibv_recv_wr wr = {.wr_id = RECEIVE | n, .sg_list = &sge, .num_sge = 1}, *bad;
    REQUIRE(ibv_post_recv(m->receiver, &wr, &bad) == 0);
}

static void post_receives(struct messenger *m)
{
    for (uint64_t n = 0; n < RECEIVES; n++)
        post_receive(m, n);
}

static struct messenger *new_messenger(uint32_t senders_receives)
{
    struct messenger *m = calloc(1, sizeof *m);
    REQUIRE(m && (m->cq = ibv_create_cq(context, TX_DEPTH + RECEIVES, NULL, NULL, 0)));
    m->sender = m->receiver = create_qp(m->cq, TX_DEPTH, senders_receives);
    m->payload = new_payload(MESSAGE, RECEIVES * MESSAGE);
    m->element = (struct ibv_sge){.length = MESSAGE, .lkey = m->payload.lkey};
    m->request = (struct ibv_send_wr){
        .sg_list = &m->element, .num_sge = 1, .send_flags = IBV_SEND_SIGNALED};
    return m;
}

static struct messenger *unconnected_messenger(void)
{
    return new_messenger(RECEIVES);
}

static struct messenger *messenger_to_itself(void)
{
    struct messenger *m = new_messenger(1);
    m->receiver = create_qp(m->cq, 1, RECEIVES);
    connect_pair(m->sender, m->receiver);
    post_receives(m);
    return m;
}

static inline void send_message(struct messenger *m, bool last)
{
    struct ibv_send_wr *bad;
    m->element.addr = (uintptr_t)source(&m->payload, m->sent);
    m->request.wr_id = m->sent++;
    m->request.opcode = last ? IBV_WR_SEND_WITH_IMM : IBV_WR_SEND;
    REQUIRE(ibv_post_send(m->sender, &m->request, &bad) == 0);
}

/* Polls once, and posts a new receive for each one that has completed. If `resend` is set, it does
 * the same for sends. */
static inline void poll_messages(struct messenger *m, bool resend)
{
    struct ibv_wc wcs[POLL];
    int count = ibv_poll_cq(m->cq, POLL, wcs);
    REQUIRE(count >= 0);
    for (struct ibv_wc *wc = wcs; wc < wcs + count; wc++) {
        if (wc->wr_id & RECEIVE) {
            uint64_t n = m->received++;
            expect(wc, RECEIVE | n);
            REQUIRE(wc->byte_len == MESSAGE);
            spot_check(&m->payload, n, n % RECEIVES, MESSAGE);
            m->ended = wc->wc_flags & IBV_WC_WITH_IMM;
            post_receive(m, n + RECEIVES);
        } else {
            expect(wc, m->acknowledged++);
            if (resend)
                send_message(m, false);
        }
    }
}

static void await_message(struct messenger *m)
{
    for (uint64_t received = m->received; m->received == received;)
        poll_messages(m, false);
}

/* Waits for all that is outstanding, and checks the messages that are still in their slots. */
static struct outcome finish(struct messenger *m, uint64_t operations, uint64_t start,
                             bool receives)
{
    while (m->acknowledged < m->sent || (receives && !m->ended))
        poll_messages(m, false);
    struct outcome outcome = {.operations = operations, .nanos = now() - start};
    m->ended = false;
    for (uint64_t n = m->received - MIN(m->received, RECEIVES); n < m->received; n++)
        check(&m->payload, n, n % RECEIVES, MESSAGE, 0);
    return outcome;
}

static struct outcome stream_sends(struct messenger *m, uint64_t duration)
{
    uint64_t first = m->sent, start = now();
    while (m->sent - first < TX_DEPTH)
        send_message(m, false);
    while (now() - start < duration)
        for (uint64_t next_look = m->acknowledged + 2 * TX_DEPTH; m->acknowledged < next_look;)
            poll_messages(m, true);
    while (m->sent - m->acknowledged == TX_DEPTH)
        poll_messages(m, false);
    send_message(m, true);
    return finish(m, m->sent - first, start, m->receiver != m->sender);
}

static struct outcome sink(struct messenger *m)
{
    uint64_t first = m->received, start = now();
    while (!m->ended)
        poll_messages(m, false);
    return finish(m, m->received - first, start, true);
}

static struct outcome ping(struct messenger *m, uint64_t duration)
{
    uint64_t first = m->sent, start = now();
    while (!m->ended) {
        uint64_t posted = now();
        send_message(m, posted - start >= duration && m->sent > first + 1);
        await_message(m);
        record(now() - posted);
    }
    return with_latency(finish(m, m->sent - first, start, true));
}

static struct outcome pong(struct messenger *m)
{
    uint64_t first = m->sent, start = now();
    while (!m->ended) {
        await_message(m);
        send_message(m, m->ended);
    }
    return finish(m, m->sent - first, start, true);
}

/* RDMA writes between queue pairs of one adapter. */
#pragma once

#include "device.h"
#include "timing.h"

enum { LARGEST = 1 << 20, IN_FLIGHT = 4 << 20 };
enum { FLOW_SHIFT = 48, LONGEST_CHAIN = 32, MAX_FLOWS = 64 };

struct flow {
    struct ibv_qp *qp;
    uint64_t posted, completed;
};

struct writer {
    struct ibv_cq *cq;
    struct payload payload;
    uint64_t size, depth, chain, flow_count;
    struct flow flows[MAX_FLOWS];
    struct ibv_send_wr requests[LONGEST_CHAIN];
    struct ibv_sge elements[LONGEST_CHAIN];
};

static struct writer *new_writer(uint64_t flows)
{
    struct writer *w = calloc(1, sizeof *w);
    REQUIRE(w && (w->cq = ibv_create_cq(context, flows * TX_DEPTH, NULL, NULL, 0)));
    for (; w->flow_count < flows; w->flow_count++) {
        struct ibv_qp *qp = w->flows[w->flow_count].qp = create_qp(w->cq, TX_DEPTH, 1);
        connect_pair(qp, create_qp(w->cq, 1, 1));
    }
    w->payload = new_payload(LARGEST, IN_FLIGHT);
    return w;
}

static void add_idle(struct writer *w, uint64_t count, uint64_t depth)
{
    for (uint64_t i = 0; i < count / 2; i++)
        connect_pair(create_qp(w->cq, depth, depth), create_qp(w->cq, depth, depth));
}

static void shape_writes(struct writer *w, uint64_t size, uint64_t chain)
{
    REQUIRE(powerof2(size) && size >= 8 && size <= LARGEST);
    w->size = size;
    w->chain = chain;
    for (w->depth = TX_DEPTH; w->depth * size * w->flow_count > IN_FLIGHT;)
        w->depth /= 2;
    REQUIRE(chain >= 1 && chain <= MIN(w->depth, LONGEST_CHAIN));
    for (uint64_t i = 0; i < chain; i++) {
        w->elements[i] = (struct ibv_sge){.length = size, .lkey = w->payload.lkey};
        w->requests[i] = (struct ibv_send_wr){
            .next = i + 1 < chain ? &w->requests[i + 1] : NULL,
            .sg_list = &w->elements[i], .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE,
            .send_flags = IBV_SEND_SIGNALED, .wr.rdma.rkey = w->payload.rkey};
    }
}

static inline uint64_t slot(const struct writer *w, uint64_t flow, uint64_t n)
{
    return flow * w->depth + (n & (w->depth - 1));
}

static inline void post_writes(struct writer *w, uint64_t flow)
{
    struct ibv_send_wr *bad;
    for (uint64_t i = 0; i < w->chain; i++) {
        uint64_t n = w->flows[flow].posted++;
        w->requests[i].wr_id = flow << FLOW_SHIFT | n;
        w->requests[i].wr.rdma.remote_addr =
            (uintptr_t)w->payload.slots + slot(w, flow, n) * w->size;
        w->elements[i].addr = (uintptr_t)source(&w->payload, n);
    }
    REQUIRE(ibv_post_send(w->flows[flow].qp, w->requests, &bad) == 0);
}

/* Checks a completion, and returns its flow. */
static inline uint64_t complete_write(struct writer *w, const struct ibv_wc *wc)
{
    uint64_t flow = wc->wr_id >> FLOW_SHIFT;
    REQUIRE(flow < w->flow_count);
    uint64_t n = w->flows[flow].completed++;
    expect(wc, flow << FLOW_SHIFT | n);
    spot_check(&w->payload, n, slot(w, flow, n), w->size);
    return flow;
}

static void check_last_writes(const struct writer *w, uint64_t flow, uint64_t first)
{
    uint64_t end = w->flows[flow].posted;
    for (uint64_t n = end - MIN(end - first, w->depth); n < end; n++)
        check(&w->payload, n, slot(w, flow, n), w->size, 0);
}

static inline uint64_t fill_queue(struct writer *w, uint64_t flow, void (*after_post)(void))
{
    uint64_t count = 0;
    for (; w->flows[flow].posted - w->flows[flow].completed + w->chain <= w->depth;
         count += w->chain) {
        post_writes(w, flow);
        after_post();
    }
    return count;
}

/* Always inlined, so that an `after_post` that does nothing costs nothing. */
__attribute__((always_inline)) static inline struct outcome
stream_writes(struct writer *w, uint64_t size, uint64_t chain, uint64_t duration,
              void (*after_post)(void))
{
    uint64_t first[MAX_FLOWS], posted = 0, completed = 0, next_look = 0;
    struct ibv_wc wcs[POLL];
    bool running = true;
    shape_writes(w, size, chain);

    uint64_t start = now();
    for (uint64_t flow = 0; flow < w->flow_count; flow++) {
        first[flow] = w->flows[flow].posted;
        posted += fill_queue(w, flow, after_post);
    }
    while (completed < posted) {
        int count = ibv_poll_cq(w->cq, POLL, wcs);
        REQUIRE(count >= 0);
        for (int i = 0; i < count; i++) {
            uint64_t flow = complete_write(w, &wcs[i]);
            if (running)
                posted += fill_queue(w, flow, after_post);
        }
        completed += count;
        if (completed >= next_look) {
            running = now() - start < duration;
            next_look = completed + 2 * w->depth;
        }
    }
    struct outcome outcome = {.operations = completed, .nanos = now() - start};

    outcome.fewest = completed;
    for (uint64_t flow = 0; flow < w->flow_count; flow++) {
        check_last_writes(w, flow, first[flow]);
        outcome.fewest = MIN(outcome.fewest, w->flows[flow].posted - first[flow]);
    }
    return outcome;
}

static struct outcome write_one_by_one(struct writer *w, uint64_t period, uint64_t duration)
{
    shape_writes(w, 8, 1);
    uint64_t first = w->flows[0].posted, operations = 0, start = now(), end;
    do {
        struct ibv_wc wc;
        int count;
        uint64_t posted = now();
        post_writes(w, 0);
        while ((count = ibv_poll_cq(w->cq, 1, &wc)) == 0)
            ;
        end = now();
        REQUIRE(count == 1);
        record(end - posted);
        complete_write(w, &wc);
        uint64_t due = start + period * ++operations;
        if (due > end)
            nanosleep(&(struct timespec){(due - end) / 1000000000, (due - end) % 1000000000}, NULL);
    } while (end - start < duration);
    struct outcome outcome = {.operations = operations, .nanos = now() - start};
    check_last_writes(w, 0, first);
    return with_latency(outcome);
}

/* Opening the device, connecting queue pairs, and the payload with its checks. */
#pragma once

#include <err.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>

#define REQUIRE(condition) \
    ((condition) ? (void)0 : errx(1, "%s:%d: failed: %s", __FILE__, __LINE__, #condition))

enum { TX_DEPTH = 128, RECEIVES = 512, POLL = 32, VARIANTS = 61, SPOT_CHECK = 1021 };
enum { ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE };

static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_port_attr port;
/* The address of the port itself, for queue pairs that connect through loopback. */
static struct ibv_ah_attr own_address;

/* Takes the first active port, and on RoCE its first GID that is RoCE v2 over IPv4, if any. */
static void find_port(void)
{
    static const uint8_t ipv4[12] = {[10] = 0xff, 0xff};
    struct ibv_gid_entry entry;
    while (port.state != IBV_PORT_ACTIVE)
        REQUIRE(ibv_query_port(context, ++own_address.port_num, &port) == 0);
    own_address.is_global = port.link_layer == IBV_LINK_LAYER_ETHERNET;
    for (int i = MIN(port.gid_tbl_len, 256) - 1, best = 0; own_address.is_global && i >= 0; i--) {
        if (ibv_query_gid_ex(context, own_address.port_num, i, &entry, 0) != 0)
            continue;
        int rank = 2 * (entry.gid_type == IBV_GID_TYPE_ROCE_V2) + !memcmp(&entry.gid, ipv4, 12);
        if (rank >= best) {
            own_address.grh = (struct ibv_global_route){entry.gid, .sgid_index = i, .hop_limit = 1};
            best = rank;
        }
    }
}

static void open_device(void)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);
    REQUIRE(devices && devices[0]);
    REQUIRE(context = ibv_open_device(devices[0]));
    REQUIRE(pd = ibv_alloc_pd(context));
    ibv_free_device_list(devices);
    find_port();
}

static uint16_t own_lid(void)
{
    return port.lid;
}

static struct ibv_qp *create_qp(struct ibv_cq *cq, uint32_t sends, uint32_t receives)
{
    struct ibv_qp_init_attr attr = {
        .send_cq = cq, .recv_cq = cq, .cap = {sends, receives, 1, 1, 0}, .qp_type = IBV_QPT_RC};
    struct ibv_qp *qp = ibv_create_qp(pd, &attr);
    REQUIRE(qp);
    return qp;
}

static void connect_qp(struct ibv_qp *qp, uint16_t lid, uint32_t number)
{
    static const struct { enum ibv_qp_state state; int mask; } steps[] = {
        {IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS},
        {IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                          IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER},
        {IBV_QPS_RTS, IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
                          IBV_QP_MAX_QP_RD_ATOMIC},
    };
    struct ibv_qp_attr attr = {
        .port_num = own_address.port_num, .qp_access_flags = ACCESS, .path_mtu = port.active_mtu,
        .dest_qp_num = number, .ah_attr = own_address,
        .min_rnr_timer = 1, .timeout = 20, .retry_cnt = 7, .rnr_retry = 7};
    attr.ah_attr.dlid = lid;
    for (size_t i = 0; i < sizeof steps / sizeof *steps; i++) {
        attr.qp_state = steps[i].state;
        REQUIRE(ibv_modify_qp(qp, &attr, IBV_QP_STATE | steps[i].mask) == 0);
    }
}

static void connect_pair(struct ibv_qp *first, struct ibv_qp *second)
{
    connect_qp(first, own_lid(), second->qp_num);
    connect_qp(second, own_lid(), first->qp_num);
}

static inline void expect(const struct ibv_wc *wc, uint64_t wr_id)
{
    if (wc->status != IBV_WC_SUCCESS || wc->wr_id != wr_id)
        errx(1, "request %#lx was due, but %#lx completed with status %d", wr_id, wc->wr_id,
             wc->status);
}

/* A fixed pattern to send from, and slots for it to arrive in. */
struct payload {
    char *pattern, *slots;
    uint32_t lkey, rkey;
};

static struct payload new_payload(size_t largest, size_t slots_len)
{
    size_t pattern_len = roundup(largest + VARIANTS * 64, 4096), len = pattern_len + slots_len;
    uint64_t *words = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(words != MAP_FAILED);
    struct ibv_mr *mr = ibv_reg_mr(pd, words, len, ACCESS);
    REQUIRE(mr);
    for (size_t i = 0; i < len / 8; i++)
        words[i] = i < pattern_len / 8 ? (i + 1) * 0x9e3779b97f4a7c15 : 0;
    return (struct payload){(char *)words, (char *)words + pattern_len, mr->lkey, mr->rkey};
}

static inline char *source(const struct payload *payload, uint64_t n)
{
    return payload->pattern + n % VARIANTS * 64;
}

/* Checks that a slot holds operation `n`, from byte `skip` on. */
static void check(const struct payload *payload, uint64_t n, uint64_t slot, size_t size,
                  size_t skip)
{
    if (memcmp(source(payload, n) + skip, payload->slots + slot * size + skip, size - skip))
        errx(1, "the %zu bytes of operation %lu did not arrive as sent", size, n);
}

static inline void spot_check(const struct payload *payload, uint64_t n, uint64_t slot, size_t size)
{
    if (n % SPOT_CHECK == 0)
        check(payload, n, slot, size, size - 8);
}

// sequences ADDRESS SEED ROUNDS [wait]: makes random calls, in turn and out of turn, on a few
// identifiers that connect to each other, and prints every outcome and event.
//
// Apart from the answer to a request, the software adapter has its events ready when a call returns.
// With `wait` the program gives the kernel's threads time, until nothing else in the machine can run.

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SLOTS = 8, STEPS = 60, PORTS = 2 };
enum call {
    CREATE, DESTROY, REUSE, BIND, LISTEN, RESOLVE, ROUTE, CONNECT, ACCEPT, ESTABLISH, REJECT, NOTIFY,
    DISCONNECT, ATTRIBUTES, CALLS,
};
static const char *const NAMES[] = {
    "create", "destroy", "reuse", "bind", "listen", "resolve", "route", "connect", "accept",
    "establish", "reject", "notify", "disconnect", "attributes",
};

static struct slot {
    struct rdma_cm_id *id;
    // Never connected. It only lends its number.
    struct ibv_qp *qp;
    // What a program that keeps to the handshake would do next.
    enum call next;
    // Its request or reply has had no answer yet.
    int is_unanswered;
} slots[SLOTS];

static struct rdma_event_channel *channel;
static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct in_addr host;
static enum rdma_port_space space;
static int first_port, waits;
static unsigned long long state;

static unsigned below(unsigned count) {
    state = state * 6364136223846793005ULL + 1442695040888963407ULL;
    return (state >> 33) % count;
}

static void fail(const char *what) {
    perror(what);
    exit(1);
}

static void wait_until_idle(void) {
    int file = open("/proc/loadavg", O_RDONLY);
    for (int calm = 0, tries = 0; calm < 2 && tries < 5000; tries++) {
        char text[80] = "";
        usleep(500);
        calm = pread(file, text, sizeof text - 1, 0) > 0 && strstr(text, " 1/") ? calm + 1 : 0;
    }
    close(file);
}

static int slot_of_id(struct rdma_cm_id *id) {
    for (int i = 0; i < SLOTS; i++)
        if (slots[i].id == id)
            return i;
    return -1;
}

static int slot_of_qp(uint32_t number) {
    for (int i = 0; i < SLOTS; i++)
        if (slots[i].qp && slots[i].qp->qp_num == number)
            return i;
    return -1;
}

static uint32_t own_qp(struct slot *slot) {
    struct ibv_qp_init_attr init = {
        .send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = {1, 1, 1, 1, 0}};
    if (!slot->qp && !(slot->qp = ibv_create_qp(pd, &init)))
        fail("ibv_create_qp");
    return slot->qp->qp_num;
}

static int destroy(struct slot *slot) {
    int outcome = rdma_destroy_id(slot->id);
    if (slot->qp)
        ibv_destroy_qp(slot->qp);
    *slot = (struct slot){0};
    return outcome;
}

static void print_data(const void *data, int len) {
    unsigned sum = 0;
    for (int i = 0; i < len; i++)
        sum = sum * 31 + ((const unsigned char *)data)[i];
    printf(" data %d %x", len, sum);
}

static void print_event(struct rdma_cm_event *event) {
    struct rdma_conn_param *conn = &event->param.conn;
    struct rdma_ud_param *ud = &event->param.ud;
    printf("  %d: %s status %d", slot_of_id(event->listen_id ?: event->id),
           rdma_event_str(event->event), event->status);
    if (space == RDMA_PS_UDP) {
        print_data(ud->private_data, ud->private_data_len);
        printf(" qp %d qkey %x port %d", slot_of_qp(ud->qp_num), ud->qkey, ud->ah_attr.port_num);
    } else {
        print_data(conn->private_data, conn->private_data_len);
        printf(" qp %d reads %d %d flow %d retries %d %d srq %d", slot_of_qp(conn->qp_num),
               conn->responder_resources, conn->initiator_depth, conn->flow_control,
               conn->retry_count, conn->rnr_retry_count, conn->srq);
    }
    struct sockaddr_in *own = &event->id->route.addr.src_sin, *peer = &event->id->route.addr.dst_sin;
    printf(" paths %d local %d %d\n", event->id->route.num_paths, own->sin_addr.s_addr == host.s_addr,
           peer->sin_addr.s_addr == host.s_addr);
}

static enum call call_after(enum rdma_cm_event_type event) {
    switch (event) {
    case RDMA_CM_EVENT_ADDR_RESOLVED: return ROUTE;
    case RDMA_CM_EVENT_ROUTE_RESOLVED: return CONNECT;
    case RDMA_CM_EVENT_CONNECT_REQUEST: return ACCEPT;
    case RDMA_CM_EVENT_CONNECT_RESPONSE: return ESTABLISH;
    case RDMA_CM_EVENT_ESTABLISHED: case RDMA_CM_EVENT_DISCONNECTED: return DISCONNECT;
    default: return DESTROY;
    }
}

// Returns how many it has printed.
static int take_events(void) {
    struct rdma_cm_event *event;
    int count = 0;
    for (int more = 1; more;) {
        if (waits)
            wait_until_idle();
        for (more = 0; rdma_get_cm_event(channel, &event) == 0;) {
            struct rdma_cm_id *id = event->id;
            enum rdma_cm_event_type type = event->event;
            // When this one comes is a matter of time.
            if (type != RDMA_CM_EVENT_TIMEWAIT_EXIT) {
                print_event(event);
                count++;
            }
            rdma_ack_cm_event(event);
            int slot = slot_of_id(type == RDMA_CM_EVENT_CONNECT_REQUEST ? NULL : id);
            if (slot < 0) {
                more = 1;
                rdma_destroy_id(id);
            } else if (type != RDMA_CM_EVENT_TIMEWAIT_EXIT) {
                slots[slot].id = id;
                slots[slot].is_unanswered = 0;
                slots[slot].next = call_after(type);
            }
        }
    }
    return count;
}

static struct rdma_conn_param parameters(struct slot *slot) {
    // Each message's room, one more, and less.
    static const int lengths[] = {0, 1, 20, 56, 0, 7, 33, 56, 57, 136, 137, 148, 149, 180, 181, 196, 197};
    static unsigned char data[256];
    for (int i = 0; i < 256; i++)
        data[i] = below(256);
    struct rdma_conn_param param = {.private_data = data, .qp_num = own_qp(slot)};
    param.private_data_len = lengths[below(below(2) ? 8 : 17)];
    param.responder_resources = below(4);
    param.initiator_depth = below(4);
    param.flow_control = below(2);
    param.retry_count = below(10);
    param.rnr_retry_count = below(10);
    param.srq = below(2);
    return param;
}

static int print_attributes(struct rdma_cm_id *id) {
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT + below(4)};
    int mask;
    printf(" for state %d", attr.qp_state);
    if (rdma_init_qp_attr(id, &attr, &mask))
        return -1;
    printf(" mask %x", mask);
#define SHOW(bit, value) \
    if (mask & IBV_QP_##bit) \
        printf(" " #bit " %x", (unsigned)(value))
    // The higher bits are rights to flush, on an adapter that can.
    SHOW(ACCESS_FLAGS, attr.qp_access_flags & 0xff);
    SHOW(PKEY_INDEX, attr.pkey_index);
    SHOW(PORT, attr.port_num);
    SHOW(QKEY, attr.qkey);
    SHOW(AV, attr.ah_attr.port_num);
    SHOW(DEST_QPN, slot_of_qp(attr.dest_qp_num));
    SHOW(MAX_DEST_RD_ATOMIC, attr.max_dest_rd_atomic);
    SHOW(MAX_QP_RD_ATOMIC, attr.max_rd_atomic);
    SHOW(MIN_RNR_TIMER, attr.min_rnr_timer);
    SHOW(RETRY_CNT, attr.retry_cnt);
    SHOW(RNR_RETRY, attr.rnr_retry);
    return 0;
}

// Only traffic can come before the confirmation, so the peer is about to give that.
static int notify(struct rdma_cm_id *id) {
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_RTR};
    int mask;
    if (rdma_notify(id, IBV_EVENT_COMM_EST) || rdma_init_qp_attr(id, &attr, &mask))
        return -1;
    take_events();
    struct slot *peer = &slots[slot_of_qp(attr.dest_qp_num)];
    peer->next = DISCONNECT;
    return rdma_establish(peer->id);
}

static int make(enum call call, struct slot *slot) {
    struct rdma_cm_id *id = slot->id;
    struct sockaddr_in to = {.sin_family = AF_INET, .sin_addr = host};
    to.sin_port = htons(first_port + (below(8) ? 0 : below(PORTS)));
    struct rdma_conn_param param = parameters(slot);
    int flag = below(2);
    switch (call) {
    case CREATE:
        slot->next = slot == slots ? BIND : RESOLVE;
        return rdma_create_id(channel, &slot->id, NULL, space);
    case DESTROY: return destroy(slot);
    case REUSE: return rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, &flag, sizeof flag);
    case BIND:
        slot->next = LISTEN;
        to.sin_addr.s_addr = flag ? host.s_addr : INADDR_ANY;
        return rdma_bind_addr(id, (struct sockaddr *)&to);
    case LISTEN: slot->next = ATTRIBUTES; return rdma_listen(id, 0);
    case RESOLVE: slot->next = DESTROY; return rdma_resolve_addr(id, NULL, (struct sockaddr *)&to, 60000);
    case ROUTE: return rdma_resolve_route(id, 60000);
    case CONNECT: slot->next = ATTRIBUTES; return rdma_connect(id, &param);
    case ACCEPT: slot->next = ATTRIBUTES; return rdma_accept(id, &param);
    case ESTABLISH: slot->next = DISCONNECT; return rdma_establish(id);
    case REJECT: slot->next = DESTROY; return rdma_reject(id, param.private_data, param.private_data_len);
    case NOTIFY: return notify(id);
    case DISCONNECT: slot->next = DESTROY; return rdma_disconnect(id);
    default: return print_attributes(id);
    }
}

static void step(struct slot *slot, int is_in_turn) {
    enum call call = is_in_turn ? slot->next : 1 + below(CALLS - 1);
    if (!slot->id)
        call = CREATE;
    // librdmacm would follow a null pointer.
    else if (!slot->id->verbs && (call == ROUTE || call == CONNECT || call == ACCEPT))
        call = ATTRIBUTES;
    // Each of these would reject the peer, and Linux would then take minutes to destroy the identifier.
    else if (slot->is_unanswered && (call == ACCEPT || call == ESTABLISH || call == REJECT))
        call = ATTRIBUTES;
    // Linux would offer the peer queue pair 0, which is not the guest's to offer.
    else if (space == RDMA_PS_UDP && call == ESTABLISH)
        call = ATTRIBUTES;
    printf("%d: %s", (int)(slot - slots), NAMES[call]);
    int error = make(call, slot) ? errno : 0;
    slot->is_unanswered |= !error && (call == CONNECT || call == ACCEPT);
    // Linux says this for a port in use if either address is a wildcard.
    printf(": %s\n", strerror(error == EADDRNOTAVAIL ? EADDRINUSE : error));
    if (call == CREATE || call == REUSE || call == ATTRIBUTES)
        return;
    while (!take_events() && call == CONNECT && !error)
        poll(&(struct pollfd){.fd = channel->fd, .events = POLLIN}, 1, -1);
}

// Identifiers with something to do are likelier, so that handshakes get far.
static struct slot *choose_slot(void) {
    struct slot *slot = NULL;
    for (int tries = 0; tries < 4; tries++) {
        slot = &slots[below(SLOTS)];
        if (slot->id && slot->next != ATTRIBUTES)
            break;
    }
    return slot;
}

int main(int count, char **arguments) {
    if (count < 4 || inet_pton(AF_INET, arguments[1], &host) != 1)
        fail("the arguments");
    int seed = atoi(arguments[2]), last_seed = seed + atoi(arguments[3]) - 1;
    struct ibv_context **devices = rdma_get_devices(NULL);
    if (!devices || !(pd = ibv_alloc_pd(devices[0])) || !(cq = ibv_create_cq(devices[0], 1, 0, 0, 0)))
        fail("the device");
    if (!(channel = rdma_create_event_channel()) || fcntl(channel->fd, F_SETFL, O_NONBLOCK))
        fail("the channel");
    waits = count > 4;
    first_port = 30000 + getpid() % 1000 * PORTS;
    for (; seed <= last_seed; seed++) {
        printf("seed %d\n", seed);
        state = seed;
        space = seed % 4 ? RDMA_PS_TCP : RDMA_PS_UDP;
        for (int i = 0; i < 3; i++)
            step(&slots[0], 1);
        for (int i = 0; i < STEPS; i++) {
            struct slot *slot = choose_slot();
            step(slot, below(4) != 0);
        }
        for (int i = 0; i < SLOTS; i++)
            if (slots[i].id) {
                destroy(&slots[i]);
                take_events();
            }
    }
}

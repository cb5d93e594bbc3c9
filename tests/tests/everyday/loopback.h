/* Two connected QPs in one process, for the C programs of this directory. */
#define _GNU_SOURCE
#include <errno.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(condition) \
	((condition) ? (void)0 : (fprintf(stderr, "line %d: %s: %m\n", __LINE__, #condition), exit(2)))

enum { GID_INDEX = 3, DEPTH = 16, BUFFER_BYTES = 4096 };

struct loopback {
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_comp_channel *channel;
	struct ibv_cq *send_cq, *recv_cq;
	struct ibv_qp *sender, *receiver;
	/* From malloc, and not initialised. */
	char *source, *sink;
	struct ibv_mr *source_mr, *sink_mr;
};

static inline void connect_qp(struct ibv_qp *qp, uint32_t peer)
{
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_INIT, .port_num = 1, .path_mtu = IBV_MTU_1024, .dest_qp_num = peer,
		.qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ, .max_dest_rd_atomic = 1,
		.min_rnr_timer = 12, .timeout = 10, .retry_cnt = 2, .rnr_retry = 7, .max_rd_atomic = 1,
		.ah_attr = { .is_global = 1, .port_num = 1, .grh = { .sgid_index = GID_INDEX, .hop_limit = 2 } },
	};
	CHECK(!ibv_query_gid(qp->context, 1, GID_INDEX, &attr.ah_attr.grh.dgid));
	CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS));
	attr.qp_state = IBV_QPS_RTR;
	CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
				     IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	attr.qp_state = IBV_QPS_RTS;
	CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
				     IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
}

static inline struct loopback open_loopback(void)
{
	struct loopback link;
	struct ibv_device **devices = ibv_get_device_list(NULL);
	CHECK(devices && devices[0]);
	CHECK(link.context = ibv_open_device(devices[0]));
	ibv_free_device_list(devices);
	CHECK(link.pd = ibv_alloc_pd(link.context));
	CHECK(link.channel = ibv_create_comp_channel(link.context));
	CHECK(link.send_cq = ibv_create_cq(link.context, DEPTH, NULL, NULL, 0));
	CHECK(link.recv_cq = ibv_create_cq(link.context, DEPTH, NULL, link.channel, 0));
	struct ibv_qp_init_attr init = {
		.send_cq = link.send_cq, .recv_cq = link.recv_cq, .qp_type = IBV_QPT_RC, .sq_sig_all = 1,
		.cap = { .max_send_wr = DEPTH, .max_recv_wr = DEPTH, .max_send_sge = 1, .max_recv_sge = 1, .max_inline_data = 32 },
	};
	CHECK(link.sender = ibv_create_qp(link.pd, &init));
	CHECK(link.receiver = ibv_create_qp(link.pd, &init));
	connect_qp(link.sender, link.receiver->qp_num);
	connect_qp(link.receiver, link.sender->qp_num);
	CHECK((link.source = malloc(BUFFER_BYTES)) && (link.sink = malloc(BUFFER_BYTES)));
	CHECK(link.source_mr = ibv_reg_mr(link.pd, link.source, BUFFER_BYTES, 0));
	CHECK(link.sink_mr = ibv_reg_mr(link.pd, link.sink, BUFFER_BYTES, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE));
	return link;
}

static inline void close_loopback(struct loopback *link)
{
	CHECK(!ibv_destroy_qp(link->sender) && !ibv_destroy_qp(link->receiver));
	CHECK(!ibv_destroy_cq(link->send_cq) && !ibv_destroy_cq(link->recv_cq));
	CHECK(!ibv_destroy_comp_channel(link->channel));
	CHECK(!ibv_dereg_mr(link->source_mr) && !ibv_dereg_mr(link->sink_mr));
	CHECK(!ibv_dealloc_pd(link->pd) && !ibv_close_device(link->context));
	free(link->source);
	free(link->sink);
}

static inline void post_send(struct loopback *link, enum ibv_wr_opcode opcode, uint32_t length, unsigned flags, void *id)
{
	struct ibv_sge sge = { (uintptr_t)link->source, length, link->source_mr->lkey };
	struct ibv_send_wr *bad, wr = {
		.wr_id = (uintptr_t)id, .sg_list = &sge, .num_sge = 1, .opcode = opcode, .send_flags = flags,
		.wr.rdma = { (uintptr_t)link->sink, link->sink_mr->rkey },
	};
	CHECK(!ibv_post_send(link->sender, &wr, &bad));
}

static inline void post_recv(struct loopback *link)
{
	struct ibv_sge sge = { (uintptr_t)link->sink, BUFFER_BYTES, link->sink_mr->lkey };
	struct ibv_recv_wr *bad, wr = { .sg_list = &sge, .num_sge = 1 };
	CHECK(!ibv_post_recv(link->receiver, &wr, &bad));
}

/* Waits for a successful completion, and gives its wr_id. */
static inline void *complete(struct ibv_cq *cq)
{
	struct ibv_wc wc;
	int count;
	while (!(count = ibv_poll_cq(cq, 1, &wc)))
		usleep(100);
	CHECK(count == 1 && wc.status == IBV_WC_SUCCESS);
	return (void *)(uintptr_t)wc.wr_id;
}

/* Sends before there is a receive and waits for an event, so that the card has to act between the program's calls. */
static inline void exchange(struct loopback *link, char letter)
{
	enum { LENGTH = 200 };
	struct ibv_cq *cq;
	void *unused;
	memset(link->source, letter, LENGTH);
	CHECK(!ibv_req_notify_cq(link->recv_cq, 0));
	post_send(link, IBV_WR_SEND, LENGTH, 0, NULL);
	post_recv(link);
	CHECK(!ibv_get_cq_event(link->channel, &cq, &unused));
	ibv_ack_cq_events(cq, 1);
	complete(link->recv_cq);
	complete(link->send_cq);
	CHECK(link->sink[0] == letter && link->sink[LENGTH - 1] == letter);
}

static inline void open_and_exchange(void)
{
	struct loopback link = open_loopback();
	exchange(&link, 'x');
	close_loopback(&link);
}

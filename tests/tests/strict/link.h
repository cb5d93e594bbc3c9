/* Two processes with connected QPs, and a socket by which they take turns. */
#define _GNU_SOURCE
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define MUST(condition) \
	((condition) ? (void)0 : (printf("line %d: not so: %s\n", __LINE__, #condition), exit(2)))
#define RIGHTS (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ)
#define GID_INDEX 3

struct remote {
	uint64_t address;
	uint32_t rkey;
};

static bool is_child;
static int peer;
static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_cq *cq;

/* Gives the other process `mine`, and waits for what it gives. */
static inline void trade(const void *mine, void *theirs, ssize_t size)
{
	MUST(write(peer, mine, size) == size && recv(peer, theirs, size, MSG_WAITALL) == size);
}

static inline void meet(void)
{
	char byte = 0;
	trade(&byte, &byte, 1);
}

static inline struct remote trade_regions(const struct ibv_mr *mr)
{
	struct remote mine = {(uintptr_t)mr->addr, mr->rkey}, theirs;
	trade(&mine, &theirs, sizeof(mine));
	return theirs;
}

/* Forks, and opens the device in both processes. */
static inline void start(void)
{
	int ends[2];
	MUST(!socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
	is_child = !fork();
	peer = ends[is_child];
	close(ends[!is_child]);
	struct ibv_device **devices = ibv_get_device_list(NULL);
	MUST(devices && (context = ibv_open_device(devices[0])));
	ibv_free_device_list(devices);
	MUST((pd = ibv_alloc_pd(context)) && (cq = ibv_create_cq(context, 256, NULL, NULL, 0)));
}

/* Gives the exit status of the parent, which is 0 if the child's is. */
static inline int finish(void)
{
	int status = 0;
	meet();
	MUST(is_child || wait(&status) > 0);
	return status != 0;
}

static inline struct ibv_qp *create_qp(struct ibv_srq *srq, bool with_builder)
{
	struct ibv_qp_init_attr_ex init = {
		.send_cq = cq, .recv_cq = cq, .srq = srq, .qp_type = IBV_QPT_RC, .pd = pd,
		.cap = {16, srq ? 0 : 16, 2, srq ? 0 : 1, 32},
		.comp_mask = IBV_QP_INIT_ATTR_PD | (with_builder ? IBV_QP_INIT_ATTR_SEND_OPS_FLAGS : 0),
		.send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE,
	};
	struct ibv_qp *qp = ibv_create_qp_ex(context, &init);
	MUST(qp);
	return qp;
}

static inline void connect_to(struct ibv_qp *qp, uint32_t qpn)
{
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = RIGHTS, .path_mtu = IBV_MTU_1024,
		.dest_qp_num = qpn, .max_dest_rd_atomic = 1, .max_rd_atomic = 1, .min_rnr_timer = 12,
		.timeout = 14, .retry_cnt = 7, .rnr_retry = 7,
		.ah_attr = {.is_global = 1, .port_num = 1, .grh = {.sgid_index = GID_INDEX, .hop_limit = 1}},
	};
	MUST(!ibv_query_gid(context, 1, GID_INDEX, &attr.ah_attr.grh.dgid));
	MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS));
	attr.qp_state = IBV_QPS_RTR;
	MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
					       IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	attr.qp_state = IBV_QPS_RTS;
	MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
					       IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC));
}

/* Connects a QP to the one that the other process gives in the same call. */
static inline struct ibv_qp *connected(struct ibv_qp *qp)
{
	uint32_t qpn;
	trade(&qp->qp_num, &qpn, sizeof(qpn));
	connect_to(qp, qpn);
	meet();
	return qp;
}

/* With an `address`, the new pages replace those that are there. */
static inline void *map(void *address, size_t size)
{
	int flags = MAP_PRIVATE | MAP_ANONYMOUS | (address ? MAP_FIXED : 0);
	void *pages = mmap(address, size, PROT_READ | PROT_WRITE, flags, -1, 0);
	MUST(pages != MAP_FAILED);
	return pages;
}

static inline struct ibv_mr *region(void *memory, size_t size)
{
	struct ibv_mr *mr = ibv_reg_mr(pd, memory, size, RIGHTS);
	MUST(mr);
	return mr;
}

static inline struct ibv_sge first_bytes(const struct ibv_mr *mr, uint32_t length)
{
	return (struct ibv_sge){(uintptr_t)mr->addr, length, mr->lkey};
}

static inline void post(struct ibv_qp *qp, uint64_t wr_id, enum ibv_wr_opcode opcode, int flags, struct ibv_sge sge,
			struct remote remote)
{
	struct ibv_send_wr *bad, wr = {
		.wr_id = wr_id, .sg_list = &sge, .num_sge = sge.length > 0, .opcode = opcode,
		.send_flags = IBV_SEND_SIGNALED | flags, .wr.rdma = {remote.address, remote.rkey},
	};
	MUST(!ibv_post_send(qp, &wr, &bad));
}

static inline void post_receive(struct ibv_qp *qp, uint64_t wr_id, struct ibv_sge sge)
{
	struct ibv_recv_wr *bad, wr = {.wr_id = wr_id, .sg_list = &sge, .num_sge = sge.length > 0};
	MUST(!(qp->srq ? ibv_post_srq_recv(qp->srq, &wr, &bad) : ibv_post_recv(qp, &wr, &bad)));
}

static inline struct ibv_wc completion(void)
{
	struct ibv_wc wc;
	int count;
	while (!(count = ibv_poll_cq(cq, 1, &wc)))
		;
	MUST(count == 1);
	return wc;
}

static inline void succeeds(void)
{
	MUST(completion().status == IBV_WC_SUCCESS);
}

/* Two processes with connected QPs, and a socket by which they take turns. */
#include "../everyday/loopback.h"

#include <stdbool.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>

#define RIGHTS (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ)

struct remote {
	uint64_t address, rkey;
};

static bool is_child;
static int peer;
static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_cq *cq;

/* Gives the other process `mine`, and waits for what it gives. */
static inline void trade(const void *mine, void *theirs, ssize_t size)
{
	CHECK(write(peer, mine, size) == size && recv(peer, theirs, size, MSG_WAITALL) == size);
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
	CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
	is_child = !fork();
	peer = ends[is_child];
	close(ends[!is_child]);
	struct ibv_device **devices = ibv_get_device_list(NULL);
	CHECK(devices && (context = ibv_open_device(devices[0])));
	ibv_free_device_list(devices);
	CHECK((pd = ibv_alloc_pd(context)) && (cq = ibv_create_cq(context, 256, NULL, NULL, 0)));
}

/* Gives the exit status of the parent, which is 0 if the child's is. */
static inline int finish(void)
{
	int status = 0;
	meet();
	CHECK(is_child || wait(&status) > 0);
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
	CHECK(qp);
	return qp;
}

/* Connects a QP to the one that the other process gives in the same call. */
static inline struct ibv_qp *connected(struct ibv_qp *qp)
{
	uint32_t qpn;
	trade(&qp->qp_num, &qpn, sizeof(qpn));
	connect_qp(qp, qpn);
	meet();
	return qp;
}

/* With an `address`, the new pages replace those that are there. */
static inline void *map(void *address, size_t size)
{
	int flags = MAP_PRIVATE | MAP_ANONYMOUS | (address ? MAP_FIXED : 0);
	void *pages = mmap(address, size, PROT_READ | PROT_WRITE, flags, -1, 0);
	CHECK(pages != MAP_FAILED);
	return pages;
}

static inline struct ibv_mr *region(void *memory, size_t size)
{
	struct ibv_mr *mr = ibv_reg_mr(pd, memory, size, RIGHTS);
	CHECK(mr);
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
	CHECK(!ibv_post_send(qp, &wr, &bad));
}

static inline void post_receive(struct ibv_qp *qp, uint64_t wr_id, struct ibv_sge sge)
{
	struct ibv_recv_wr *bad, wr = {.wr_id = wr_id, .sg_list = &sge, .num_sge = sge.length > 0};
	CHECK(!(qp->srq ? ibv_post_srq_recv(qp->srq, &wr, &bad) : ibv_post_recv(qp, &wr, &bad)));
}

static inline struct ibv_wc completion(void)
{
	struct ibv_wc wc;
	int count;
	while (!(count = ibv_poll_cq(cq, 1, &wc)))
		;
	CHECK(count == 1);
	return wc;
}

static inline void succeeds(void)
{
	CHECK(completion().status == IBV_WC_SUCCESS);
}

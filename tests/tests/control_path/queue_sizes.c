/* Creates 1,320 queues of seeded sizes. Each line has what was asked for, a colon, and what was granted or the errno. */
#include "common.h"

static unsigned seed = 1;

#define PICK(...) ((const int[]){ __VA_ARGS__ }[rand_r(&seed) % COUNT(((const int[]){ __VA_ARGS__ }))])

static void print_cap(const struct ibv_qp_cap *cap)
{
	printf("%u %u %u %u %u", cap->max_send_wr, cap->max_recv_wr, cap->max_send_sge, cap->max_recv_sge,
	       cap->max_inline_data);
}

static void try_qp(struct ibv_pd *pd, struct ibv_cq *cq, struct ibv_srq *srq)
{
	struct ibv_qp_init_attr_ex attr = { .send_cq = cq, .recv_cq = cq, .pd = pd, .comp_mask = IBV_QP_INIT_ATTR_PD };
	struct ibv_qp *qp;

	attr.qp_type = PICK(IBV_QPT_RC, IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD, IBV_QPT_XRC_SEND);
	attr.cap.max_send_wr = PICK(0, 1, 2, 3, 7, 64, 100, 1000, 2048, 2049, 8192, 32768, 32769);
	attr.cap.max_recv_wr = PICK(0, 1, 2, 5, 100, 1000, 4096, 32768, 32769);
	attr.cap.max_send_sge = PICK(0, 1, 1, 2, 3, 12, 28, 30, 31, 52, 60, 63);
	attr.cap.max_recv_sge = PICK(0, 1, 1, 2, 3, 16, 30, 32, 33);
	attr.cap.max_inline_data = PICK(0, 0, 0, 1, 60, 220, 828, 829, 956, 1024);
	if (PICK(0, 0, 0, 1) && attr.qp_type != IBV_QPT_XRC_SEND)
		attr.srq = srq;
	if (PICK(0, 1)) {
		attr.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
		attr.send_ops_flags = IBV_QP_EX_WITH_SEND;
	}
	printf("qp %d %d %d ", attr.qp_type, !!attr.srq, !!attr.send_ops_flags);
	print_cap(&attr.cap);
	if (!(qp = ibv_create_qp_ex(pd->context, &attr))) {
		printf(": errno %d\n", errno);
		return;
	}
	printf(": ");
	print_cap(&attr.cap);
	printf("\n");
	CHECK(ibv_destroy_qp(qp) == 0);
}

static void try_srq(struct ibv_pd *pd)
{
	struct ibv_srq_init_attr init = { 0 };
	struct ibv_srq *srq;

	init.attr.max_wr = PICK(0, 1, 2, 63, 64, 1000, 16384, 32767, 32768, 32769);
	init.attr.max_sge = PICK(0, 1, 2, 3, 15, 30, 31, 32, 33);
	printf("srq %u %u: ", init.attr.max_wr, init.attr.max_sge);
	if (!(srq = ibv_create_srq(pd, &init))) {
		printf("errno %d\n", errno);
		return;
	}
	printf("%u %u\n", init.attr.max_wr, init.attr.max_sge);
	CHECK(ibv_destroy_srq(srq) == 0);
}

/* The answer has the first size, the result of the resize, and the size after it. */
static void try_cq(struct ibv_context *context)
{
	int entries = PICK(0, 1, 2, 63, 64, 65, 4095, 4096, 100000, 4194304);
	int vector = PICK(0, 0, 0, -1, 1000);
	int resized = PICK(0, 1, 5, 64, 5000, 4194304);
	struct ibv_cq *cq;

	printf("cq %d %d %d: ", entries, vector, resized);
	if (!(cq = ibv_create_cq(context, entries, NULL, NULL, vector))) {
		printf("errno %d\n", errno);
		return;
	}
	printf("%d ", cq->cqe);
	printf("%d ", ibv_resize_cq(cq, resized));
	printf("%d\n", cq->cqe);
	CHECK(ibv_destroy_cq(cq) == 0);
}

int main(void)
{
	struct ibv_context *context = open_first_device();
	struct ibv_pd *pd = ibv_alloc_pd(context);
	struct ibv_cq *cq = ibv_create_cq(context, 8, NULL, NULL, 0);
	struct ibv_srq *srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { .max_wr = 4, .max_sge = 1 } });

	CHECK(cq && srq);
	for (int i = 0; i < 1200; i++)
		try_qp(pd, cq, srq);
	for (int i = 0; i < 80; i++)
		try_srq(pd);
	for (int i = 0; i < 40; i++)
		try_cq(context);
	return 0;
}

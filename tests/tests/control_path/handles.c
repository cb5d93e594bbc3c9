/* A command on an object goes by its public `handle` and `context`. If either is wrong, the object is left as it was. */
#include "common.h"

static struct ibv_context *other_context;

/* In the other context the handle may name one of the provider's own objects. Its type is wrong, which is EINVAL. */
#define REFUSES(object, call) \
	do { \
		__typeof__(*object) before = *object; \
		int result; \
		object->handle = 0xdead; \
		CHECK((call) == ENOENT); \
		object->handle = before.handle; \
		object->context = other_context; \
		CHECK((result = call) == ENOENT || result == EINVAL); \
		object->context = before.context; \
		printf("refused: %s\n", #call); \
	} while (0)

/* Sends through every object, to show that none has lost its queues or keys. */
static void exchange(struct ibv_qp *qp, struct ibv_mr *mr)
{
	char *memory = mr->addr;
	struct ibv_sge source = { (uintptr_t)memory, 100, mr->lkey }, sink = { (uintptr_t)memory + 100, 100, mr->lkey };
	struct ibv_recv_wr receive = { .sg_list = &sink, .num_sge = 1 }, *bad_receive;
	struct ibv_send_wr send = { .sg_list = &source, .num_sge = 1, .opcode = IBV_WR_SEND }, *bad_send;
	struct ibv_wc wc;

	memset(memory, 7, 100);
	CHECK(ibv_post_srq_recv(qp->srq, &receive, &bad_receive) == 0 && ibv_post_send(qp, &send, &bad_send) == 0);
	while (ibv_poll_cq(qp->recv_cq, 1, &wc) == 0)
		;
	CHECK(wc.status == IBV_WC_SUCCESS && memcmp(memory, memory + 100, 100) == 0);
}

int main(void)
{
	static char memory[200];
	struct ibv_context *context = open_first_device();
	struct ibv_pd *pd = ibv_alloc_pd(context);
	struct ibv_cq *cq = ibv_create_cq(context, 8, NULL, NULL, 0);
	struct ibv_mr *mr = ibv_reg_mr(pd, memory, sizeof memory, IBV_ACCESS_LOCAL_WRITE);
	struct ibv_srq *srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { .max_wr = 4, .max_sge = 1 } });
	struct ibv_qp_init_attr init = {
		.send_cq = cq, .recv_cq = cq, .srq = srq, .qp_type = IBV_QPT_RC, .cap = { .max_send_wr = 4, .max_send_sge = 1 },
	};
	struct ibv_qp *qp = ibv_create_qp(pd, &init);
	struct ibv_ah_attr address = own_address(context);
	struct ibv_mw *mw = ibv_alloc_mw(pd, IBV_MW_TYPE_2);
	struct ibv_ah *ah = ibv_create_ah(pd, &address);
	struct ibv_qp_attr qp_attr = { .qp_state = IBV_QPS_RESET };
	struct ibv_srq_attr srq_attr;

	CHECK(cq && mr && srq && qp);
	other_context = open_first_device();
	connect_to_itself(qp);

	REFUSES(qp, ibv_destroy_qp(qp));
	REFUSES(srq, ibv_destroy_srq(srq));
	REFUSES(cq, ibv_destroy_cq(cq));
	REFUSES(mr, ibv_dereg_mr(mr));
	REFUSES(pd, ibv_dealloc_pd(pd));
	/* Not every NIC has windows or address handles, and mlx4 keeps its address handles from the kernel. */
	if (mw)
		REFUSES(mw, ibv_dealloc_mw(mw));
	if (ah && !strstr(context->device->name, "mlx4"))
		REFUSES(ah, ibv_destroy_ah(ah));

	/* The other commands go by the handle too. */
	qp->handle ^= 0x8000;
	srq->handle ^= 0x8000;
	CHECK(ibv_modify_qp(qp, &qp_attr, IBV_QP_STATE) != 0);
	CHECK(ibv_query_qp(qp, &qp_attr, IBV_QP_STATE, &init) != 0);
	CHECK(ibv_query_srq(srq, &srq_attr) != 0);
	qp->handle ^= 0x8000;
	srq->handle ^= 0x8000;

	exchange(qp, mr);
	CHECK((!ah || ibv_destroy_ah(ah) == 0) && (!mw || ibv_dealloc_mw(mw) == 0));
	CHECK(ibv_destroy_qp(qp) == 0 && ibv_destroy_srq(srq) == 0 && ibv_destroy_cq(cq) == 0);
	CHECK(ibv_dereg_mr(mr) == 0 && ibv_dealloc_pd(pd) == 0);
	return 0;
}

/*
 * Common bugs of RDMA programs. Usage: mistakes CASE wrong|right.
 *
 * The parent is the requester. With "wrong", the program ignores error completions and exits with 0, so that only a
 * finding can fail the run. The two cases that no finding covers exit with 1 if they get the wrong data.
 */
#include "link.h"

#define SIZE 4096
/* The card holds a request back for 1 ms. A process that loses its CPU may take longer, but not in every round. */
#define ROUNDS 20
#define GUILTY 0xbad

static bool is_wrong;
static struct ibv_mr *buffer;
static struct remote theirs;

static void completes(void)
{
	CHECK(completion().status == IBV_WC_SUCCESS || is_wrong);
}

static void source_reused(void)
{
	struct ibv_qp *qp = connected(create_qp(NULL, false));
	struct ibv_sge other = first_bytes(region(map(NULL, SIZE), SIZE), 8);
	for (int round = 0; round < ROUNDS && !is_child; round++) {
		post(qp, 1, IBV_WR_RDMA_WRITE, 0, other, theirs);
		post(qp, GUILTY, IBV_WR_RDMA_WRITE, 0, first_bytes(buffer, SIZE), theirs); /* source-reused */
		post(qp, 3, IBV_WR_RDMA_WRITE, 0, other, theirs);
		((char *)buffer->addr)[SIZE - 1] += is_wrong;
		for (int request = 0; request < 3; request++)
			succeeds();
		((char *)buffer->addr)[SIZE - 1]++;
	}
}

static void source_reused_with_builder(void)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(connected(create_qp(NULL, true)));
	struct ibv_sge sge = first_bytes(buffer, SIZE), other = first_bytes(region(map(NULL, SIZE), SIZE), 8);
	for (int round = 0; round < ROUNDS && !is_child; round++) {
		ibv_wr_start(qp);
		qp->wr_flags = 0;
		qp->wr_id = GUILTY;
		ibv_wr_rdma_write(qp, theirs.rkey, theirs.address);
		ibv_wr_set_sge(qp, sge.lkey, sge.addr, sge.length);
		qp->wr_flags = IBV_SEND_SIGNALED;
		qp->wr_id = 2;
		ibv_wr_rdma_write(qp, theirs.rkey, theirs.address);
		ibv_wr_set_sge_list(qp, 1, &other);
		CHECK(!ibv_wr_complete(qp)); /* source-reused-with-builder */
		*(char *)buffer->addr += is_wrong;
		succeeds();
	}
}

/* Two changes of a posted source that are right: inline data is already copied, and a fence waits for a read. */
static void source_changed_rightly(void)
{
	struct ibv_qp *qp = connected(create_qp(NULL, false));
	memset(buffer->addr, is_child, SIZE);
	meet();
	for (int round = 0; round < ROUNDS && !is_child; round++) {
		post(qp, 1, IBV_WR_RDMA_WRITE, IBV_SEND_INLINE, first_bytes(buffer, 16), theirs);
		memset(buffer->addr, round + 2, SIZE);
		succeeds();
		post(qp, 2, IBV_WR_RDMA_READ, 0, first_bytes(buffer, SIZE), theirs);
		post(qp, 3, IBV_WR_RDMA_WRITE, IBV_SEND_FENCE, first_bytes(buffer, SIZE), theirs);
		succeeds();
		succeeds();
	}
}

static void deregistered(void)
{
	for (int round = 0; round < ROUNDS; round++) {
		struct ibv_qp *qp = connected(create_qp(NULL, false));
		if (is_child)
			continue;
		struct ibv_mr *mr = region(buffer->addr, SIZE);
		post(qp, GUILTY, IBV_WR_RDMA_READ, 0, first_bytes(mr, SIZE), theirs); /* deregistered */
		if (!is_wrong)
			succeeds();
		CHECK(!ibv_dereg_mr(mr) && !ibv_destroy_qp(qp));
	}
}

/* A send waits for ever: wrongly, for a receive, or rightly, for a peer that has gone. */
static void deregistered_while_retrying(void)
{
	struct ibv_qp *qp = connected(create_qp(NULL, false));
	if (is_child && !is_wrong)
		CHECK(!ibv_destroy_qp(qp));
	meet();
	if (is_child)
		return;
	post(qp, GUILTY, IBV_WR_SEND, 0, first_bytes(buffer, SIZE), theirs); /* deregistered-while-retrying */
	/* The card makes its first try before it takes this command. */
	CHECK(!ibv_modify_qp(qp, &(struct ibv_qp_attr){.min_rnr_timer = 1}, IBV_QP_MIN_RNR_TIMER) || !is_wrong);
	CHECK(!ibv_dereg_mr(buffer) && !ibv_destroy_qp(qp));
}

/* The write stays in flight behind a send that has no receive yet. */
static void deregistered_remote(void)
{
	struct ibv_qp *qp = connected(create_qp(NULL, false));
	if (!is_child) {
		post(qp, 1, IBV_WR_SEND, 0, first_bytes(buffer, 0), theirs);
		post(qp, GUILTY, IBV_WR_RDMA_WRITE, 0, first_bytes(buffer, SIZE), theirs); /* deregistered-remote */
	}
	meet();
	if (is_child) {
		CHECK(!is_wrong || !ibv_dereg_mr(buffer));
		post_receive(qp, 1, first_bytes(region(map(NULL, SIZE), SIZE), 0));
	}
	succeeds();
	if (!is_child)
		completes();
}

/* Sends into the second of three receives, after `spoil` has had the region of that one. */
static void receive_into(struct ibv_mr *mr, struct ibv_srq *srq, void (*spoil)(struct ibv_mr *))
{
	struct ibv_qp *qp = connected(create_qp(srq, false));
	if (is_child) {
		post_receive(qp, 1, first_bytes(buffer, 256));
		post_receive(qp, GUILTY, first_bytes(mr, 256)); /* receive */
		post_receive(qp, 3, first_bytes(buffer, 256));
		if (is_wrong)
			spoil(mr);
	}
	meet();
	for (int message = 0; message < 2; message++) {
		if (!is_child)
			post(qp, 1, IBV_WR_SEND, 0, first_bytes(buffer, 256), theirs);
		completes();
	}
}

/* Writes twice to or from `mr`. In between, `spoil` has it, in the responder if `is_remote`. */
static void write_through(struct ibv_mr *mr, bool is_remote, void (*spoil)(struct ibv_mr *))
{
	struct ibv_qp *qp = connected(create_qp(NULL, false));
	struct remote target = trade_regions(mr);
	for (int round = 0; round < 2; round++) {
		if (!is_child) {
			post(qp, round ? GUILTY : 1, IBV_WR_RDMA_WRITE, 0, first_bytes(mr, 256), target); /* write */
			completes();
		}
		meet();
		if (is_wrong && round == 0 && is_child == is_remote)
			spoil(mr);
		meet();
	}
}

static void deregister(struct ibv_mr *mr)
{
	CHECK(!ibv_dereg_mr(mr));
}

static void unmap(struct ibv_mr *mr)
{
	CHECK(!munmap(mr->addr, mr->length));
}

static void replace(struct ibv_mr *mr)
{
	memset(map(mr->addr, mr->length), 1, mr->length);
}

/* The new region must not make the old one look right again. */
static void replace_and_register(struct ibv_mr *mr)
{
	replace(mr);
	region(mr->addr, mr->length);
}

static void discard(struct ibv_mr *mr)
{
	CHECK(!madvise(mr->addr, mr->length, MADV_DONTNEED));
}

static void release(struct ibv_mr *mr)
{
	free(mr->addr);
}

/* What spoils a registration cache: the C library unmaps a large block, and maps the next in its place. */
static void reallocate(struct ibv_mr *mr)
{
	free(mr->addr);
	CHECK(malloc(mr->length));
}

/* Unmapping a registered region's other pages is right, as long as no transfer uses them. */
static void unmap_the_end(struct ibv_mr *mr)
{
	CHECK(!munmap((char *)mr->addr + mr->length / 2, mr->length / 2));
}

/* A region whose first bytes are in the middle of `large`, where the card locks no page. */
static struct ibv_mr middle_of(const struct ibv_mr *large)
{
	struct ibv_mr part = *large;
	part.addr = (char *)large->addr + large->length / 2;
	part.length = 1 << 16;
	return part;
}

static void read_too_early(void)
{
	struct ibv_qp *qp = connected(create_qp(NULL, false));
	volatile char *byte = buffer->addr;
	*byte = 'n';
	meet();
	for (int round = 0; round < ROUNDS && !is_child; round++) {
		*byte = 'o';
		post(qp, 1, IBV_WR_RDMA_READ, 0, first_bytes(buffer, SIZE), theirs);
		char early = *byte;
		succeeds();
		if ((is_wrong ? early : *byte) == 'o')
			puts("the destination held the old bytes"), exit(1);
	}
}

static void order_between_qps(void)
{
	struct ibv_qp *qps[] = {connected(create_qp(NULL, false)), connected(create_qp(NULL, false))};
	for (int round = 0; round < 5 * ROUNDS && !is_child; round++) {
		post(qps[0], 1, IBV_WR_RDMA_WRITE, 0, first_bytes(buffer, 8), theirs);
		post(qps[is_wrong], 2, IBV_WR_RDMA_WRITE, 0, first_bytes(buffer, 8), theirs);
		if (completion().wr_id != 1)
			puts("the second write overtook the first"), exit(1);
		succeeds();
	}
}

/* A real card has sent the message by the time that its QP is destroyed, or its process has ended. */
static void last_message(bool destroys)
{
	struct ibv_qp *qp = connected(create_qp(NULL, false));
	if (!is_child)
		post_receive(qp, 1, first_bytes(buffer, SIZE));
	meet();
	if (is_child) {
		post(qp, 1, IBV_WR_SEND, 0, first_bytes(buffer, SIZE), theirs);
		CHECK(!destroys || !ibv_destroy_qp(qp));
		exit(0);
	}
	succeeds();
	exit(0);
}

/* A real card has also delivered a write by the time that the responder has heard of its post and torn down. */
static void responder_leaves(void)
{
	struct ibv_qp *qp = connected(create_qp(NULL, false));
	if (!is_child)
		post(qp, 1, IBV_WR_RDMA_WRITE, 0, first_bytes(buffer, SIZE), theirs);
	meet();
	if (is_child)
		CHECK(!ibv_destroy_qp(qp));
	meet();
	if (!is_child)
		succeeds();
}

int main(int argc, char **argv)
{
	CHECK(argc == 3);
	is_wrong = !strcmp(argv[2], "wrong");
	start();
	buffer = region(map(NULL, SIZE), SIZE);
	theirs = trade_regions(buffer);
	struct ibv_mr *mapped = region(map(NULL, 1 << 17), 1 << 17);
	struct ibv_mr *small = region(calloc(1, SIZE), SIZE), *large = region(calloc(1, 1 << 22), 1 << 22);
	struct ibv_mr middle = middle_of(region(map(NULL, 1 << 22), 1 << 22));
	struct ibv_srq *srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {.max_wr = 8, .max_sge = 1}});
	CHECK(srq);

#define CASE(name, call) \
	if (!strcmp(argv[1], name)) \
		return call, finish()
	CASE("source-reused", source_reused());
	CASE("source-reused-with-builder", source_reused_with_builder());
	CASE("source-changed-rightly", source_changed_rightly());
	CASE("deregistered", deregistered());
	CASE("deregistered-while-retrying", deregistered_while_retrying());
	CASE("deregistered-remote", deregistered_remote());
	CASE("deregistered-receive", receive_into(mapped, NULL, deregister));
	CASE("unmapped", write_through(mapped, false, unmap));
	CASE("unmapped-middle", write_through(&middle, false, unmap));
	CASE("unmapped-middle-remote", write_through(&middle, true, unmap));
	CASE("unmapped-middle-receive", receive_into(&middle, NULL, unmap));
	CASE("unmapped-elsewhere", write_through(mapped, true, unmap_the_end));
	CASE("replaced", write_through(mapped, false, replace_and_register));
	CASE("replaced-remote", write_through(mapped, true, replace));
	CASE("replaced-receive", receive_into(mapped, srq, replace));
	CASE("discarded", write_through(mapped, true, discard));
	CASE("reallocated", write_through(large, false, reallocate));
	CASE("freed", write_through(small, false, release));
	CASE("freed-remote", write_through(small, true, release));
	CASE("freed-receive", receive_into(small, NULL, release));
	CASE("read-too-early", read_too_early());
	CASE("order-between-qps", order_between_qps());
	CASE("last-message-before-destroy", last_message(true));
	CASE("last-message-before-exit", last_message(false));
	CASE("responder-leaves", responder_leaves());
	CHECK(!"a known case");
}

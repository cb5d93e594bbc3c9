/* A correct program for sanitizers and valgrind. With an argument, it also makes the mistake of that name. */
#include "loopback.h"

#include <semaphore.h>

enum { THREADS = 3, ROUNDS = 100 };

static struct loopback shared;
static sem_t credits;
static int racy_count;
static const char *mistake = "";

static void *count_if_mistaken(void *unused)
{
	if (!strcmp(mistake, "race"))
		racy_count++;
	return unused;
}

static void *exchange_alone(void *unused)
{
	for (int round = 0; round < 3; round++)
		open_and_exchange();
	return unused;
}

/* Only the completion orders the writing of a record here before its reading in the thread that polls. */
static void *post_records(void *unused)
{
	for (int round = 0; round < ROUNDS; round++) {
		sem_wait(&credits);
		int *record = malloc(sizeof *record);
		*record = 1;
		post_send(&shared, IBV_WR_RDMA_WRITE, 24, IBV_SEND_INLINE, record);
	}
	return unused;
}

int main(int count, char **arguments)
{
	pthread_t threads[3 * THREADS];
	int sum = 0;
	if (count > 1)
		mistake = arguments[1];
	shared = open_loopback();
	exchange(&shared, 'a');
	sem_init(&credits, 0, DEPTH);
	for (int i = 0; i < THREADS; i++) {
		CHECK(!pthread_create(&threads[3 * i], NULL, count_if_mistaken, NULL));
		CHECK(!pthread_create(&threads[3 * i + 1], NULL, exchange_alone, NULL));
		CHECK(!pthread_create(&threads[3 * i + 2], NULL, post_records, NULL));
	}
	for (int i = 0; i < THREADS * ROUNDS; i++) {
		int *record = complete(shared.send_cq);
		sum += *record;
		free(record);
		sem_post(&credits);
	}
	for (int i = 0; i < 3 * THREADS; i++)
		CHECK(!pthread_join(threads[i], NULL));
	close_loopback(&shared);
	if (!strcmp(mistake, "use-after-free"))
		racy_count = shared.sink[0];
	printf("%d records came back\n", sum);
}

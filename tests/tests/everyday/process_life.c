/* What programs do to their threads and descriptors around verbs. The argument names the case. */
#include "loopback.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>

static struct loopback link_of_main;
static pthread_t main_thread;

static void say_exited(void)
{
	puts("exit handlers ran");
}

/* Ends the main thread, and runs `body` in the one that is left. */
static void leave_to(void *(*body)(void *))
{
	pthread_t thread;
	main_thread = pthread_self();
	CHECK(!pthread_create(&thread, NULL, body, NULL));
	pthread_exit(NULL);
}

/* Joining returns a moment before Linux takes the thread's memory from it. */
static void await_end_of_main(void)
{
	CHECK(!pthread_join(main_thread, NULL));
	for (char name[256]; readlink("/proc/self/exe", name, sizeof name) > 0;)
		usleep(1000);
}

static void *go_on(void *unused)
{
	await_end_of_main();
	if (link_of_main.context)
		exchange(&link_of_main, 'b');
	open_and_exchange();
	puts("exchanged");
	return unused;
}

static void *terminate(void *unused)
{
	await_end_of_main();
	kill(getpid(), SIGTERM);
	pause();
	return unused;
}

static void close_everything(const char *how)
{
	if (!strcmp(how, "closefrom"))
		closefrom(3);
	else if (!strcmp(how, "close_range"))
		CHECK(!close_range(3, ~0U, 0));
	else if (!strcmp(how, "syscall"))
		CHECK(!syscall(SYS_close_range, 3, ~0U, 0));
	else
		for (int descriptor = 3; descriptor < 1024; descriptor++)
			close(descriptor);
}

/* Files of the program's own take the numbers that were closed, and the emulator must leave them alone. */
static void close_and_exchange(const char *how)
{
	enum { FILES = 800 };
	int files[FILES], high = fcntl(2, F_DUPFD, 1000);
	close_everything(how);
	CHECK(high >= 0 && fcntl(high, F_GETFD) == -1);
	for (int i = 0; i < FILES; i++)
		CHECK((files[i] = memfd_create("file", 0)) >= 0);
	CHECK(files[0] == 3);
	open_and_exchange();
	for (int i = 0; i < FILES; i++)
		CHECK(lseek(files[i], 0, SEEK_END) == 0 && write(files[i], "x", 1) == 1 && !close(files[i]));
}

int main(int count, char **arguments)
{
	const char *name = arguments[1], *how = arguments[count - 1];
	atexit(say_exited);
	if (!strcmp(name, "main-exits-first"))
		leave_to(go_on);
	if (!strcmp(name, "clearenv"))
		clearenv();
	link_of_main = open_loopback();
	exchange(&link_of_main, 'a');
	if (!strcmp(name, "main-exits"))
		leave_to(go_on);
	if (!strcmp(name, "sigterm"))
		leave_to(terminate);
	if (!strcmp(name, "only-thread-exits"))
		pthread_exit(NULL);
	if (!strcmp(name, "child-closes")) {
		int status;
		if (!fork()) {
			close_and_exchange(how);
			pthread_exit(NULL);
		}
		CHECK(wait(&status) > 0 && status == 0);
		exchange(&link_of_main, 'c');
	}
	if (!strcmp(name, "closes")) {
		close_loopback(&link_of_main);
		close_and_exchange(how);
	}
	puts("exchanged");
}

/*
 * Loads extension modules as Python does, each with its libraries in a scope of its own, and then runs them.
 * An argument "close" runs and unloads those before it.
 */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void *modules[8];
static int count;

static void run_and_close(void)
{
	for (int i = 0; i < count; i++)
		((void (*)(void))dlsym(modules[i], "run"))();
	while (count)
		dlclose(modules[--count]);
}

int main(int argc, char **argv)
{
	for (int i = 1; i < argc; i++) {
		if (strcmp(argv[i], "close") == 0) {
			run_and_close();
		} else if (!(modules[count++] = dlopen(argv[i], RTLD_NOW | RTLD_LOCAL))) {
			fprintf(stderr, "%s\n", dlerror());
			return EXIT_FAILURE;
		}
	}
	run_and_close();
	return EXIT_SUCCESS;
}

/* sys OP A B [OP A B]...: the system calls that bash lacks. There are no MSYS2 headers, hence the numbers. */
typedef struct { long long head[6], atime[2], mtime[2], ctime[2], tail[4]; } status;
int strcmp(), unlink(), rmdir(), mkdir(), rename(), chmod(), stat(), utimensat(), open(), creat(), dprintf();
long long read(int, void *, long long), write(int, void *, long long), strtoll();
void perror(), _exit(), _dll_crt0(), *cygwin_internal();
static int run(int count, char **word) {
    static char buffer[65536];
    int failed = 0;
    for (word++; *word; word += 3) {
        char *op = word[0], *a = word[1], *b = word[2];
        status x, y;
        long long n = 1;
        if (!strcmp(op, "unlink")) n = unlink(a);
        if (!strcmp(op, "rmdir")) n = rmdir(a);
        if (!strcmp(op, "mkdir")) n = mkdir(a, 0777);
        if (!strcmp(op, "rename")) n = rename(a, b);
        if (!strcmp(op, "chmod")) n = chmod(a, (int)strtoll(b, 0, 8));
        if (!strcmp(op, "like")) n = stat(b, &x) || utimensat(-2, a, x.atime, 0);
        if (!strcmp(op, "date")) n = utimensat(-2, a, (long long[]){strtoll(b, 0, 10), 0, strtoll(b, 0, 10), 0}, 0);
        if (!strcmp(op, "copy")) {
            int from = *a ? open(a, 0) : 0, to = *b ? creat(b, 0666) : 1;
            while ((n = read(from, buffer, sizeof buffer)) > 0 && write(to, buffer, n) == n);
        }
        if (!strcmp(op, "cnewer") && !(n = stat(a, &x) || stat(b, &y)))
            if (x.ctime[0] == y.mtime[0] ? x.ctime[1] > y.mtime[1] : x.ctime[0] > y.mtime[0]) dprintf(1, "%s\n", a);
        if (n) perror(a), failed = 1;
    }
    _exit(failed);
}
void start(void) { /* what the runtime's crt0 does: fill in its per_process and hand over */
    char *process = cygwin_internal(8);
    *(int *)(process + 8) = 328, *(int *)(process + 12) = 3006, *(int *)(process + 244) = 357;
    static int binary = 0x10000;
    *(void **)(process + 56) = &binary, *(void **)(process + 64) = run;
    _dll_crt0();
}

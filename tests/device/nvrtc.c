/* Compiles a file with NVRTC, which has no system headers: nvrtc FILE OPTION... It prints the PTX. */
#include <nvrtc.h>
#include <stdio.h>
#include <stdlib.h>

int main(int count, const char **arguments) {
    static char text[1 << 16];
    nvrtcProgram program;
    size_t size;
    snprintf(text, sizeof text, "#include \"%s\"\n", arguments[1]);
    if (nvrtcCreateProgram(&program, text, "program.cu", 0, NULL, NULL)) return 1;
    const nvrtcResult result = nvrtcCompileProgram(program, count - 2, arguments + 2);

    nvrtcGetProgramLogSize(program, &size);
    char *output = calloc(size + 1, 1);
    nvrtcGetProgramLog(program, output);
    fputs(output, stderr);
    if (result || nvrtcGetPTXSize(program, &size)) return 1;
    output = realloc(output, size);
    return nvrtcGetPTX(program, output) || puts(output) < 0;
}

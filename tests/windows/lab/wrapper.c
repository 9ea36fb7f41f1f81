/* cmd\git.exe: puts git's folders on PATH and runs the real one, as Git for Windows' wrapper does. */
#include <windows.h>
#include <stdio.h>
int main(void) {
    static wchar_t old[32768], path[32768], git[MAX_PATH], suite[64] = L"sid";
    STARTUPINFOW start = {sizeof start};
    PROCESS_INFORMATION child;
    DWORD status;
    GetEnvironmentVariableW(L"PATH", old, 32768);
    GetEnvironmentVariableW(L"WINLAB_GIT", suite, 64);
    swprintf(git, MAX_PATH, L"C:\\Program Files\\Git\\%ls\\bin", suite);
    swprintf(path, 32768, L"%ls;C:\\Program Files\\Git\\usr\\bin;%ls", git, old);
    SetEnvironmentVariableW(L"PATH", path);
    SetEnvironmentVariableW(L"MSYSTEM", L"MINGW64");
    if (!CreateProcessW(wcscat(git, L"\\git.exe"), GetCommandLineW(), 0, 0, TRUE, 0, 0, 0, &start, &child)) return 127;
    WaitForSingleObject(child.hProcess, INFINITE);
    GetExitCodeProcess(child.hProcess, &status);
    return status;
}

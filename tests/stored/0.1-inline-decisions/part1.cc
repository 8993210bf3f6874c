
extern "C" int printf(const char *, ...);
template <int N> struct Log {
  int total = 0;
  void add(int x) { total += x * N; if (total % 7 == 0) printf("%d is round\n", total); }
  void show(const char *name) { printf("%s %d: %d\n", name, N, total); }
  int twice() { return total * 2; }
};
inline void banner(int n) { for (int i = 0; i < n; i++) printf("%d of %d\n", i, n); printf("--\n"); }
int part1(int x) {
  Log<1> log; Log<1 + 10> other;
  banner(x); log.add(x); other.add(log.twice()); log.show("part"); other.show("other");
  return other.twice();
}

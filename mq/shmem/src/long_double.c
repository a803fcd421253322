/* What needs `long double`, which Rust can neither pass by value nor compute with. */

_Static_assert(sizeof(long double) == 16, "long_double.rs gives it 16 bytes");

/* In long_double.rs. A null context pointer means the call that takes none. */
void halyard_long_double_put(void *const *context, long double *dest, const long double *value, int pe);
void halyard_long_double_get(void *const *context, long double *value, const long double *source, int pe);

void halyard_shmem_longdouble_p(long double *dest, long double value, int pe)
{
    halyard_long_double_put(0, dest, &value, pe);
}

void halyard_shmem_ctx_longdouble_p(void *context, long double *dest, long double value, int pe)
{
    halyard_long_double_put(&context, dest, &value, pe);
}

long double halyard_shmem_longdouble_g(const long double *source, int pe)
{
    long double value;
    halyard_long_double_get(0, &value, source, pe);
    return value;
}

long double halyard_shmem_ctx_longdouble_g(void *context, const long double *source, int pe)
{
    long double value;
    halyard_long_double_get(&context, &value, source, pe);
    return value;
}

void halyard_long_double_add(long double *left, const long double *right)
{
    *left += *right;
}

void halyard_long_double_multiply(long double *left, const long double *right)
{
    *left *= *right;
}

/* -1, 0 or 1; or 2 if either is not a number. */
int halyard_long_double_compare(const long double *left, const long double *right)
{
    return *left < *right ? -1 : *left == *right ? 0 : *left > *right ? 1 : 2;
}

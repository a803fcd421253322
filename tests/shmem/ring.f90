! Passes values of each of Fortran's types to the next PE, and reads them back.
program ring
  implicit none
  include 'shmem.fh'
  integer, external :: shmem_my_pe, num_pes
  integer, save :: flag = 0, numbers(3) = 0
  integer(8), save :: long_flag(1) = 0
  logical, save :: truths(2) = .false.
  character, save :: letters(3) = '-'
  double precision, save :: doubles(2) = 0
  complex, save :: complexes(2) = 0
  complex(8), save :: wide(2) = 0
  integer :: me, next, previous, got(3) = 0
  character :: got_letters(3) = ' '
  complex(8) :: got_wide(2) = 0

  call start_pes(0)
  me = shmem_my_pe()
  next = modulo(me + 1, num_pes())
  previous = modulo(me - 1, num_pes())

  call shmem_integer_put(numbers, [me, me + 1], 2, next)
  call shmem_logical_put(truths, [.true.], 1, next)
  call shmem_putmem_nbi(letters, ['a', 'b'], 2, next)
  call shmem_double_put_nbi(doubles, [2d0], 1, next)
  call shmem_complex_put_nbi(complexes, [(1, 2)], 1, next)
  call shmem_put128(wide, [(3d0, 4d0)], 1, next)
  call shmem_quiet()
  call shmem_put8(long_flag, [2_8**40], 1, next)
  call shmem_put4(flag, 1, 1, next)
  call shmem_wait_until(flag, SHMEM_CMP_EQ, 1)
  call shmem_int8_wait(long_flag, 0_8)

  if (any(numbers /= [previous, previous + 1, 0])) call shmem_global_exit(2)
  if (.not. truths(1) .or. truths(2)) call shmem_global_exit(3)
  if (any(nint(doubles) /= [2, 0]) .or. any(nint(aimag(complexes)) /= [2, 0])) call shmem_global_exit(4)
  call shmem_get64(got, numbers, 1, next)
  call shmem_integer_get(got(3), flag, 1, me)
  call shmem_character_get(got_letters, letters, 3, next)
  call shmem_get128(got_wide, wide, 2, next)
  if (any(got /= [me, me + 1, 1]) .or. any(got_letters /= ['a', 'b', '-'])) call shmem_global_exit(5)
  if (any(nint(aimag(got_wide)) /= [4, 0])) call shmem_global_exit(6)
  call shmem_barrier_all()
  print '("PE ", i0, " of ", i0, " passed")', me, num_pes()
  call shmem_finalize()
end program ring

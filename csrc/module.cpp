// Python bindings on the limited API. Tensors arrive as addresses, sizes and strides, so one
// binary serves every version of torch. Each call starts with an instruction set and a thread
// count.
#include <Python.h>

#include <new>

#include "api.h"

namespace {

using namespace gk;

struct Isa {
  const char* name;
  const Kernels* kernels;
};

// What this processor can run, fastest first.
std::vector<Isa> find_isas() {
  std::vector<Isa> isas;
#ifdef __x86_64__
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq")) {
    if (__builtin_cpu_supports("avx512bf16")) isas.push_back({"avx512_bf16", &avx512_bf16_kernels});
    isas.push_back({"avx512", &avx512_kernels});
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    isas.push_back({"avx2", &avx2_kernels});
  }
#endif
  isas.push_back({"baseline", &baseline_kernels});
  return isas;
}

const std::vector<Isa> kIsas = find_isas();

int to_kernels(PyObject* name, const Kernels** kernels) {
  for (const Isa& isa : kIsas) {
    if (PyUnicode_CompareWithASCIIString(name, isa.name) == 0) {
      *kernels = isa.kernels;
      return 1;
    }
  }
  PyErr_Format(PyExc_ValueError, "this processor cannot run the instruction set %R", name);
  return 0;
}

int to_pointer(PyObject* address, void** pointer) {
  *pointer = PyLong_AsVoidPtr(address);
  return !PyErr_Occurred();
}

// None, or (address, type, (rows, cols), (row stride, column stride)).
int to_matrix(PyObject* object, Matrix* m) {
  return object == Py_None ||
         PyArg_ParseTuple(object, "O&i(LL)(LL)", to_pointer, &m->data, &m->type, &m->rows, &m->cols,
                          &m->row_stride, &m->col_stride);
}

int to_ranges(PyObject* object, Ranges* r) {
  return PyArg_ParseTuple(object, "O&L", to_pointer, &r->bounds, &r->count);
}

int to_ridge(PyObject* object, Ridge* r) {
  return PyArg_ParseTuple(object, "O&O&O&O&", to_matrix, &r->gram, to_pointer, &r->members,
                          to_ranges, &r->subsets, to_matrix, &r->x);
}

int to_sweeps(PyObject* list, std::vector<Sweep>* sweeps) {
  for (Py_ssize_t i = 0; i < PyList_Size(list); ++i) {
    Sweep& s = sweeps->emplace_back();
    if (!PyArg_ParseTuple(PyList_GetItem(list, i), "O&O&O&O&LO&O&", to_matrix, &s.wide, to_matrix,
                          &s.thin, to_matrix, &s.root, to_matrix, &s.out, &s.doc_stride, to_matrix,
                          &s.weight, to_matrix, &s.projected)) {
      return 0;
    }
  }
  return !PyErr_Occurred();
}

int to_stacks(PyObject* list, std::vector<Stack>* stacks) {
  for (Py_ssize_t i = 0; i < PyList_Size(list); ++i) {
    Stack& s = stacks->emplace_back();
    if (!PyArg_ParseTuple(PyList_GetItem(list, i), "O&O&O&", to_matrix, &s.factor, to_pointer,
                          &s.momentum, to_pointer, &s.gradient)) {
      return 0;
    }
  }
  return !PyErr_Occurred();
}

int to_terms(PyObject* list, std::vector<Term>* terms) {
  for (Py_ssize_t i = 0; i < PyList_Size(list); ++i) {
    Term& t = terms->emplace_back();
    if (!PyArg_ParseTuple(PyList_GetItem(list, i), "O&O&", to_matrix, &t.left, to_matrix,
                          &t.right)) {
      return 0;
    }
  }
  return !PyErr_Occurred();
}

int to_matmuls(PyObject* list, std::vector<Matmul>* products) {
  for (Py_ssize_t i = 0; i < PyList_Size(list); ++i) {
    Matmul& p = products->emplace_back();
    if (!PyArg_ParseTuple(PyList_GetItem(list, i), "O&O&pO&", to_matrix, &p.out, to_pointer,
                          &p.bias, &p.accumulate, to_terms, &p.terms)) {
      return 0;
    }
  }
  return !PyErr_Occurred();
}

// Runs a kernel without the GIL.
template <class Kernel, class... Args>
PyObject* run(Kernel kernel, const Args&... args) {
  bool out_of_memory = false;
  PyThreadState* state = PyEval_SaveThread();
  try {
    kernel(args...);
  } catch (const std::bad_alloc&) {
    out_of_memory = true;
  }
  PyEval_RestoreThread(state);
  return out_of_memory ? PyErr_NoMemory() : Py_NewRef(Py_None);
}

PyObject* isas(PyObject*, PyObject*) {
  PyObject* names = PyTuple_New(kIsas.size());
  for (std::size_t i = 0; names && i < kIsas.size(); ++i) {
    PyTuple_SetItem(names, i, PyUnicode_FromString(kIsas[i].name));
  }
  return names;
}

PyObject* sweep(PyObject*, PyObject* args) {
  const Kernels* kernels;
  int threads, rounded;
  std::vector<Sweep> sweeps;
  Ranges docs;
  const bool ok = PyArg_ParseTuple(args, "O&iO&O&p", to_kernels, &kernels, &threads, to_sweeps,
                                   &sweeps, to_ranges, &docs, &rounded);
  return ok ? run(kernels->sweep, sweeps, docs, rounded, threads) : nullptr;
}

PyObject* dot(PyObject*, PyObject* args) {
  const Kernels* kernels;
  int threads;
  Product p;
  const bool ok = PyArg_ParseTuple(args, "O&iO&O&O&O&pp", to_kernels, &kernels, &threads, to_matrix,
                                   &p.f, to_matrix, &p.g, to_pointer, &p.diag, to_matrix, &p.out,
                                   &p.lower, &p.rounded);
  return ok ? run(kernels->dot, p, threads) : nullptr;
}

PyObject* finish(PyObject*, PyObject* args) {
  const Kernels* kernels;
  int threads, lower;
  Matrix sums, out;
  const bool ok = PyArg_ParseTuple(args, "O&iO&O&p", to_kernels, &kernels, &threads, to_matrix,
                                   &sums, to_matrix, &out, &lower);
  return ok ? run(kernels->finish, sums, out, lower, threads) : nullptr;
}

PyObject* ridge_solve(PyObject*, PyObject* args) {
  const Kernels* kernels;
  int threads;
  Ridge ridge;
  const double* lambda0;
  double eps;
  bool* unsafe;
  const bool ok = PyArg_ParseTuple(args, "O&iO&O&dO&", to_kernels, &kernels, &threads, to_ridge,
                                   &ridge, to_pointer, &lambda0, &eps, to_pointer, &unsafe);
  return ok ? run(kernels->ridge_solve, ridge, lambda0, eps, unsafe, threads) : nullptr;
}

PyObject* ridge_scores(PyObject*, PyObject* args) {
  const Kernels* kernels;
  int threads;
  Ridge ridge;
  float* out;
  const bool ok = PyArg_ParseTuple(args, "O&iO&O&", to_kernels, &kernels, &threads, to_ridge,
                                   &ridge, to_pointer, &out);
  return ok ? run(kernels->ridge_scores, ridge, out, threads) : nullptr;
}

PyObject* attend(PyObject*, PyObject* args) {
  const Kernels* kernels;
  int threads;
  Ranges docs;
  Attention a;
  const bool ok = PyArg_ParseTuple(
      args, "O&iO&O&LfO&O&O&O&|O&O&O&", to_kernels, &kernels, &threads, to_ranges, &docs,
      to_pointer, &a.known, &a.size, &a.scale, to_matrix, &a.q, to_matrix, &a.k, to_matrix, &a.v,
      to_matrix, &a.out, to_matrix, &a.grad, to_matrix, &a.dk, to_matrix, &a.dv);
  return ok ? run(kernels->attend, a, docs, threads) : nullptr;
}

// Both passes take the stacks and one array.
template <class Array, auto Pass>
PyObject* over_stacks(PyObject*, PyObject* args) {
  const Kernels* kernels;
  int threads;
  std::vector<Stack> stacks;
  Array* array;
  const bool ok = PyArg_ParseTuple(args, "O&iO&O&", to_kernels, &kernels, &threads, to_stacks,
                                   &stacks, to_pointer, &array);
  return ok ? run(kernels->*Pass, stacks, array, threads) : nullptr;
}

PyObject* eigh(PyObject*, PyObject* args) {
  const Kernels* kernels;
  int threads;
  Matrix stacked;
  double *values, *vectors;
  const bool ok = PyArg_ParseTuple(args, "O&iO&O&O&", to_kernels, &kernels, &threads, to_matrix,
                                   &stacked, to_pointer, &values, to_pointer, &vectors);
  return ok ? run(kernels->eigh, stacked, values, vectors, threads) : nullptr;
}

PyObject* mixes(PyObject*, PyObject* args) {
  const Kernels* kernels;
  int threads;
  Matrix grams;
  const Index* heights;
  const double* settings;
  float* out;
  const bool ok = PyArg_ParseTuple(args, "O&iO&O&O&O&", to_kernels, &kernels, &threads, to_matrix,
                                   &grams, to_pointer, &heights, to_pointer, &settings, to_pointer,
                                   &out);
  return ok ? run(kernels->mixes, grams, heights, settings, out, threads) : nullptr;
}

PyObject* matmul(PyObject*, PyObject* args) {
  const Kernels* kernels;
  int threads;
  std::vector<Matmul> products;
  const bool ok =
      PyArg_ParseTuple(args, "O&iO&", to_kernels, &kernels, &threads, to_matmuls, &products);
  return ok ? run(kernels->matmul, products, threads) : nullptr;
}

PyObject* rowwise(PyObject*, PyObject* args) {
  const Kernels* kernels;
  int threads;
  Rowwise r;
  const bool ok =
      PyArg_ParseTuple(args, "O&iipffO&O&O&O&O&", to_kernels, &kernels, &threads, &r.kind,
                       &r.variant, &r.first, &r.second, to_matrix, &r.x, to_matrix, &r.y, to_matrix,
                       &r.z, to_matrix, &r.grad, to_matrix, &r.out);
  return ok ? run(kernels->rowwise, r, threads) : nullptr;
}

PyMethodDef kMethods[] = {
    {"isas", isas, METH_NOARGS, nullptr},
    {"sweep", sweep, METH_VARARGS, nullptr},
    {"dot", dot, METH_VARARGS, nullptr},
    {"finish", finish, METH_VARARGS, nullptr},
    {"ridge_solve", ridge_solve, METH_VARARGS, nullptr},
    {"ridge_scores", ridge_scores, METH_VARARGS, nullptr},
    {"attend", attend, METH_VARARGS, nullptr},
    {"stack_grams", over_stacks<double, &Kernels::stack_grams>, METH_VARARGS, nullptr},
    {"stack_update", over_stacks<float, &Kernels::stack_update>, METH_VARARGS, nullptr},
    {"eigh", eigh, METH_VARARGS, nullptr},
    {"mixes", mixes, METH_VARARGS, nullptr},
    {"matmul", matmul, METH_VARARGS, nullptr},
    {"rowwise", rowwise, METH_VARARGS, nullptr},
    {},
};

PyModuleDef kModule = {PyModuleDef_HEAD_INIT, "_C", "The CPU kernels.", 0, kMethods};

}  // namespace

PyMODINIT_FUNC PyInit__C() { return PyModule_Create(&kModule); }

project('sklearn-smoother', 'c', 'cython',
        meson_version: '>=1.2', default_options: ['buildtype=release', 'c_std=c11'])

py = import('python').find_installation(pure: false)
cc = meson.get_compiler('c')

checked = get_option('boundscheck') ? 'True' : 'False'
add_project_arguments(
  '-Xlanguage_level=3', '-Xcdivision=True', '-Xwraparound=False',
  '-Xfreethreading_compatible=True',
  '-Xboundscheck=' + checked, '-Xinitializedcheck=' + checked,
  language: 'cython',
)
# Fused multiply-add would make the last bits depend on the processor.
add_project_arguments(cc.get_supported_arguments('-ffp-contract=off'), language: 'c')
# Cython emits every combination of fused types, used or not.
add_project_arguments(cc.get_supported_arguments('-Wno-unused-function'), language: 'c')

caches = []
foreach directory : [
  '.', '_adapters', '_adapters/boosting', '_adapters/catboost', '_adapters/lightgbm',
  '_adapters/meta', '_adapters/sklearn', '_adapters/xgboost', '_core', '_core/boosting',
  '_core/forest', '_core/predictors', '_native', '_smoother', '_smoother/explain',
  '_smoother/intervals', '_utils', 'diagnostics', 'ensemble', 'model_selection', 'plot',
]
  caches += directory / '__pycache__'
endforeach
install_subdir('sklearn_smoother', install_dir: py.get_install_dir(),
               exclude_directories: caches)

kernel_flags = {
  # Without this, GCC will not vectorize a loop that chooses between two floats.
  'loss_gradients': ['-fno-trapping-math'],
  'boosting_pass': ['-fno-trapping-math'],
  'dense_bins': ['-fno-trapping-math'],
  # Vectorizing across a traversal's lanes only moves them between registers.
  'tree_traversal': ['-fno-tree-slp-vectorize'],
  # GCC would merge or swap loops, and then fail to vectorize them.
  'catboost_traversal': ['-fno-loop-unroll-and-jam'],
  'binned_traversal': ['-fno-loop-unroll-and-jam', '-fno-loop-interchange'],
}
foreach name : [
  'accumulate', 'binned_traversal', 'boosting_pass', 'catboost_ctr', 'catboost_leaf_estimation',
  'catboost_traversal', 'category_tables', 'centered_kernel', 'checksum', 'dense_bins',
  'gather_scatter', 'leaf_gram', 'leaf_matmul', 'leaf_members', 'leaf_overlaps', 'leaf_runs',
  'loss_gradients', 'reduce', 'sampling', 'sklearn_tree', 'tree_builder', 'tree_traversal',
]
  py.extension_module(
    name, 'sklearn_smoother/_native' / name + '.pyx',
    c_args: cc.get_supported_arguments(kernel_flags.get(name, [])),
    dependencies: cc.find_library('m', required: false),
    subdir: 'sklearn_smoother/_native', install: true,
  )
endforeach

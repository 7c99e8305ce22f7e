"""Tests that every constructor parameter of a supported class is classified, to detect new ones.

`handled` parameters can change leaf assignments, row weights or leaf values: an adapter reproduces
their effect, raises UnsupportedModelError, or lists them as a cause of a mismatch. `ignored`
parameters only determine the splits or the number of trees, or do not affect the model.
"""

import inspect
from typing import NamedTuple

import pytest

from cases import SUPPORTED_MODELS


class Classification(NamedTuple):
    classes: str
    handled: str
    ignored: str


CLASSIFICATIONS = [
    Classification(
        classes="""sklearn.tree.DecisionTreeRegressor sklearn.tree.DecisionTreeClassifier
            sklearn.tree.ExtraTreeRegressor sklearn.tree.ExtraTreeClassifier
            sklearn.ensemble.RandomForestRegressor sklearn.ensemble.RandomForestClassifier
            sklearn.ensemble.ExtraTreesRegressor sklearn.ensemble.ExtraTreesClassifier
            sklearn.ensemble.RandomTreesEmbedding
            imblearn.ensemble.BalancedRandomForestClassifier""",
        handled="""bootstrap categorical_features class_weight criterion max_samples monotonic_cst
            random_state replacement sampling_strategy warm_start""",
        ignored="""ccp_alpha max_depth max_features max_leaf_nodes min_impurity_decrease
            min_samples_leaf min_samples_split min_weight_fraction_leaf n_estimators n_jobs
            oob_score sparse_output splitter verbose""",
    ),
    Classification(
        classes="sklearn.ensemble.BaggingRegressor sklearn.ensemble.BaggingClassifier",
        handled="""bootstrap bootstrap_features estimator max_features max_samples n_estimators
            random_state warm_start""",
        ignored="n_jobs oob_score verbose",
    ),
    Classification(
        classes="""sklearn.ensemble.GradientBoostingRegressor
            sklearn.ensemble.GradientBoostingClassifier""",
        handled="""alpha init learning_rate loss n_iter_no_change random_state subsample
            validation_fraction warm_start""",
        ignored="""ccp_alpha criterion max_depth max_features max_leaf_nodes min_impurity_decrease
            min_samples_leaf min_samples_split min_weight_fraction_leaf n_estimators tol verbose""",
    ),
    Classification(
        classes="""sklearn.ensemble.HistGradientBoostingRegressor
            sklearn.ensemble.HistGradientBoostingClassifier""",
        handled="""categorical_features class_weight early_stopping l2_regularization learning_rate
            loss monotonic_cst quantile random_state scoring validation_fraction warm_start""",
        ignored="""interaction_cst max_bins max_depth max_features max_iter max_leaf_nodes
            min_samples_leaf n_iter_no_change tol verbose""",
    ),
    Classification(
        classes="sklearn.neighbors.KNeighborsRegressor",
        handled="algorithm leaf_size metric metric_params n_neighbors p weights",
        ignored="n_jobs",
    ),
    Classification(
        classes="""sklearn.ensemble.VotingRegressor sklearn.compose.TransformedTargetRegressor
            sklearn.multioutput.MultiOutputRegressor sklearn.multioutput.MultiOutputClassifier
            sklearn.frozen.FrozenEstimator sklearn.pipeline.Pipeline imblearn.pipeline.Pipeline""",
        handled="estimator estimators func inverse_func regressor steps transformer weights",
        ignored="check_inverse memory n_jobs transform_input verbose",
    ),
    Classification(
        classes="sklearn.model_selection.GridSearchCV sklearn.model_selection.RandomizedSearchCV",
        handled="estimator refit",
        ignored="""cv error_score n_iter n_jobs param_distributions param_grid pre_dispatch
            random_state return_train_score scoring verbose""",
    ),
    Classification(
        classes="xgboost.XGBModel xgboost.XGBRegressor xgboost.XGBClassifier",
        handled="""base_score booster callbacks colsample_bylevel colsample_bynode colsample_bytree
            device early_stopping_rounds enable_categorical feature_types kwargs learning_rate
            max_delta_step max_depth min_child_weight missing monotone_constraints multi_strategy
            num_parallel_tree objective random_state reg_alpha reg_lambda sampling_method
            scale_pos_weight subsample tree_method""",
        ignored="""eval_metric feature_weights gamma grow_policy importance_type
            interaction_constraints max_bin max_cat_threshold max_cat_to_onehot max_leaves
            n_estimators n_jobs validate_parameters verbosity""",
    ),
    Classification(
        classes="lightgbm.LGBMRegressor lightgbm.LGBMClassifier",
        handled="""boosting_type class_weight kwargs learning_rate objective random_state reg_alpha
            reg_lambda subsample subsample_freq""",
        ignored="""colsample_bytree importance_type max_depth min_child_samples min_child_weight
            min_split_gain n_estimators n_jobs num_leaves subsample_for_bin""",
    ),
    Classification(
        classes="catboost.CatBoostRegressor catboost.CatBoostClassifier",
        handled="""approx_on_full_history auto_class_weights boost_from_average boosting_type
            cat_features class_names class_weights classes_count combinations_ctr
            counter_calc_method ctr_description ctr_history_unit ctr_leaf_count_limit
            ctr_target_border_count embedding_features eta eval_fraction final_ctr_computation_mode
            fold_permutation_block grow_policy has_time l2_leaf_reg langevin
            leaf_estimation_backtracking leaf_estimation_iterations leaf_estimation_method
            learning_rate loss_function max_ctr_complexity model_shrink_mode model_shrink_rate
            monotone_constraints nan_mode objective one_hot_max_size per_feature_ctr
            posterior_sampling random_seed random_state reg_lambda scale_pos_weight simple_ctr
            store_all_simple_ctr target_border task_type text_features""",
        ignored="""allow_const_label allow_writing_files bagging_temperature best_model_min_trees
            bootstrap_type border_count callback colsample_bylevel custom_loss custom_metric
            data_partition depth dev_efb_max_buckets dev_score_calc_obj_block_size device_config
            devices dictionaries diffusion_temperature early_stopping_rounds eval_metric
            feature_border_type feature_calcers feature_weights first_feature_use_penalties
            fixed_binary_splits fold_len_multiplier gpu_cat_features_storage gpu_ram_part
            ignored_features input_borders iterations logging_level max_bin max_depth max_leaves
            metadata metric_period min_child_samples min_data_in_leaf model_size_reg mvs_reg
            n_estimators name num_boost_round num_leaves num_trees od_pval od_type od_wait
            output_borders penalties_coefficient per_float_feature_quantization
            per_object_feature_penalties pinned_memory_size random_score_type random_strength rsm
            sampling_frequency sampling_unit save_snapshot score_function silent snapshot_file
            snapshot_interval sparse_features_conflict_fraction subsample text_processing
            thread_count tokenizers train_dir use_best_model used_ram_limit verbose""",
    ),
]
CLASSIFICATION_BY_CLASS = {
    path: entry for entry in CLASSIFICATIONS for path in entry.classes.split()
}


@pytest.mark.parametrize("class_path", CLASSIFICATION_BY_CLASS)
def test_every_parameter_is_classified(class_path):
    module_name, _, class_name = class_path.rpartition(".")
    parameters = inspect.signature(getattr(pytest.importorskip(module_name), class_name)).parameters
    entry = CLASSIFICATION_BY_CLASS[class_path]
    handled_parameters, ignored_parameters = set(entry.handled.split()), set(entry.ignored.split())
    assert handled_parameters.isdisjoint(ignored_parameters)
    assert parameters.keys() - handled_parameters - ignored_parameters == set()


def test_all_contract_classes_are_classified():
    class_names = {path.rpartition(".")[2] for path in CLASSIFICATION_BY_CLASS}
    classes = {type(model) for models in SUPPORTED_MODELS.values() for model in models}
    external_classes = [cls for cls in classes if not cls.__module__.startswith("sklearn_smoother")]
    assert [
        cls
        for cls in external_classes
        if class_names.isdisjoint(base.__name__ for base in cls.__mro__)
    ] == []

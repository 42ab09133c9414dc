import sekai.tensor._wrapper
import sekai.wrappers._action_mask
import sekai.wrappers._actions
import sekai.wrappers._appended
import sekai.wrappers._episode_statistics
import sekai.wrappers._flatten
import sekai.wrappers._frame_stack
import sekai.wrappers._normalize_observation
import sekai.wrappers._normalize_reward
import sekai.wrappers._time_limit
import sekai.wrappers._transforms
from sekai.tensor._env import TensorEnv as TensorEnv
from sekai.tensor._market import DynamicsTensorEnv as DynamicsTensorEnv
from sekai.tensor._step_wrapper import StepWrapper as StepWrapper
from sekai.wrappers._from_numpy import from_numpy as from_numpy

Wrapper = sekai.tensor._wrapper.TensorWrapper
ActionWrapper = sekai.tensor._wrapper.TensorActionWrapper
MaskWrapper = sekai.tensor._wrapper.TensorMaskWrapper
ObservationWrapper = sekai.tensor._wrapper.TensorObservationWrapper
RewardWrapper = sekai.tensor._wrapper.TensorRewardWrapper

ActionMaskObservation = sekai.wrappers._action_mask.TensorActionMaskObservation
ClipAction = sekai.wrappers._actions.TensorClipAction
FlattenObservation = sekai.wrappers._flatten.TensorFlattenObservation
FrameStackObservation = sekai.wrappers._frame_stack.TensorFrameStackObservation
NormalizeObservation = sekai.wrappers._normalize_observation.TensorNormalizeObservation
NormalizeReward = sekai.wrappers._normalize_reward.TensorNormalizeReward
ParameterObservation = sekai.wrappers._appended.TensorParameterObservation
RecordEpisodeStatistics = sekai.wrappers._episode_statistics.TensorRecordEpisodeStatistics
RescaleAction = sekai.wrappers._actions.TensorRescaleAction
TimeAwareObservation = sekai.wrappers._appended.TensorTimeAwareObservation
TimeLimit = sekai.wrappers._time_limit.TensorTimeLimit
TransformObservation = sekai.wrappers._transforms.TensorTransformObservation
TransformReward = sekai.wrappers._transforms.TensorTransformReward

// The whole C++ interface.
#pragma once

#include "freenorm/activation.h"
#include "freenorm/attention.h"
#include "freenorm/attention_backward.h"
#include "freenorm/attention_mask.h"
#include "freenorm/backward.h"
#include "freenorm/dropout.h"
#include "freenorm/heads.h"
#include "freenorm/linear_norm.h"
#include "freenorm/norm.h"
#include "freenorm/norm_linear.h"
#include "freenorm/plan.h"
#include "freenorm/product.h"
#include "freenorm/status.h"
#include "freenorm/views.h"
